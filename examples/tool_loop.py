"""An agent that calls tools in a loop until it can answer. It uses the openai SDK, and does not import Playhead.

    playhead run --save trip.jsonl -- python examples/tool_loop.py
    playhead replay trip.jsonl -- python examples/tool_loop.py

Set MODEL to choose the model, and OPENAI_BASE_URL to use any other Chat Completions server.
"""

import json
import os
import sys

from openai import OpenAI

MODEL = os.environ.get("MODEL", "gpt-4o-mini")
MAX_TURNS = 3
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "get_weather",
            "description": "Get the current weather in a city.",
            "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
        },
    }
]


def get_weather(city: str) -> str:
    return {"Paris": "18C and cloudy", "Rome": "24C and sunny"}.get(city, "Error: no station there")


def main() -> None:
    client = OpenAI()
    task = sys.argv[1] if len(sys.argv) > 1 else "What is the weather in Rome?"
    messages = [{"role": "user", "content": task}]
    for _ in range(MAX_TURNS):
        completion = client.chat.completions.create(model=MODEL, messages=messages, tools=TOOLS)
        message = completion.choices[0].message
        if not message.tool_calls:
            print(message.content)
            return
        messages.append(message)
        for call in message.tool_calls:
            result = get_weather(**json.loads(call.function.arguments))
            print(f"{call.function.name}({call.function.arguments}): {result}")
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    print(f"No answer after {MAX_TURNS} turns.")


if __name__ == "__main__":
    main()
