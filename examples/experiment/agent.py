"""A quiz agent on the openai SDK, with a second look at its answer that REFLECTION=0 switches off.

playhead experiment examples/experiment/quiz.toml
"""

import os
import sys

from openai import OpenAI

import playhead

MODEL = os.environ.get("MODEL", "gpt-4o-mini")


def ask(client: OpenAI, module: str, prompt: str) -> str:
    reply = client.chat.completions.create(
        model=MODEL,
        messages=[{"role": "system", "content": "Answer in a few words."}, {"role": "user", "content": prompt}],
        max_tokens=24,
        seed=int(os.environ.get("PLAYHEAD_SEED", 0)),
        extra_headers=playhead.labels(module=module),
    )
    return reply.choices[0].message.content or ""


def main() -> None:
    client, question = OpenAI(), sys.argv[1]
    answer = ask(client, "answer", question)
    if os.environ.get("REFLECTION") != "0":
        answer = ask(client, "reflection", f"{question}\nA draft says: {answer}\nCheck it, and give the right answer.")
    print(answer)


if __name__ == "__main__":
    main()
