"""A quiz agent that answers a question and then checks its own answer. REFLECTION=0 turns the second call off.

It uses the openai SDK. To measure whether the second call is worth its cost, run:

    playhead experiment examples/experiment/quiz.toml
"""

import os
import sys

from openai import OpenAI

import playhead

MODEL = os.environ.get("MODEL", "gpt-4o-mini")


def call_model(client: OpenAI, module: str, prompt: str) -> str:
    completion = client.chat.completions.create(
        model=MODEL,
        messages=[{"role": "system", "content": "Answer in a few words."}, {"role": "user", "content": prompt}],
        max_tokens=24,
        seed=int(os.environ.get("PLAYHEAD_SEED", 0)),
        extra_headers=playhead.labels(module=module),
    )
    return completion.choices[0].message.content or ""


def main() -> None:
    client = OpenAI()
    question = sys.argv[1]
    answer = call_model(client, "answer", question)
    if os.environ.get("REFLECTION") != "0":
        prompt = f"{question}\nA draft says: {answer}\nCheck it, and give the right answer."
        answer = call_model(client, "reflection", prompt)
    print(answer)


if __name__ == "__main__":
    main()
