"""An orchestrator that splits a task among workers, each of which has a conversation of its own.

It uses the openai SDK's Responses API. Run it with:

    playhead run -- python examples/orchestrator.py "Compare a weekend in Porto and in Seville."
"""

import json
import os
import sys

from openai import OpenAI

MODEL = os.environ.get("MODEL", "gpt-4o-mini")
MAX_TURNS = 4
DELEGATE = {
    "type": "function",
    "name": "delegate",
    "description": "Have a researcher answer one question.",
    "parameters": {"type": "object", "properties": {"question": {"type": "string"}}, "required": ["question"]},
}


def delegate(client: OpenAI, question: str) -> str:
    return client.responses.create(model=MODEL, instructions="You research one question.", input=question).output_text


def main() -> None:
    client = OpenAI()
    task = sys.argv[1] if len(sys.argv) > 1 else "Compare a weekend in Porto and in Seville."
    history = [{"role": "user", "content": task}]
    for _ in range(MAX_TURNS):
        response = client.responses.create(
            model=MODEL,
            instructions="Split the task, delegate the parts, and conclude.",
            input=history,
            tools=[DELEGATE],
        )
        calls = [item for item in response.output if item.type == "function_call"]
        if not calls:
            print(response.output_text)
            return
        history += response.output
        for call in calls:
            answer = delegate(client, **json.loads(call.arguments))
            history.append({"type": "function_call_output", "call_id": call.call_id, "output": answer})
    print(f"No answer after {MAX_TURNS} turns.")


if __name__ == "__main__":
    main()
