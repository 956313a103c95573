"""A travel agent that books a hotel. It has one bug, which docs/tutorial.md finds and fixes.

It calls the Chat Completions API with the standard library, so you need not install an SDK.
"""

import json
import os
import sys
import urllib.request

import playhead

SYSTEM_PROMPT = "You book hotels. If one is sold out, try another."


@playhead.tool
def find_hotels(city: str) -> str:
    """List the hotels in a city."""
    return f"Grand {city}, Little {city}"


@playhead.tool
def book_hotel(hotel: str) -> str:
    """Book a room and charge the guest's card."""
    if hotel.startswith("Grand"):
        raise RuntimeError(f"{hotel} is sold out")
    return f"Booked {hotel}"


TOOLS = {"find_hotels": find_hotels, "book_hotel": book_hotel}


def describe_tool(name: str, parameter: str) -> dict:
    """Describe a tool that takes one string, in the form that the API expects."""
    schema = {"type": "object", "properties": {parameter: {"type": "string"}}, "required": [parameter]}
    return {"type": "function", "function": {"name": name, "description": TOOLS[name].__doc__, "parameters": schema}}


def call_model(messages: list[dict]) -> dict:
    """Send the conversation to the model, and return its next message."""
    tools = [describe_tool("find_hotels", "city"), describe_tool("book_hotel", "hotel")]
    key = os.environ.get("OPENAI_API_KEY", "none")
    request = urllib.request.Request(
        url=os.environ["OPENAI_BASE_URL"] + "/chat/completions",
        data=json.dumps({"model": "gpt-4o-mini", "messages": messages, "tools": tools}).encode(),
        headers={"authorization": f"Bearer {key}", "content-type": "application/json"},
    )
    with urllib.request.urlopen(request) as response:
        return json.load(response)["choices"][0]["message"]


def run_tool(name: str, arguments: dict) -> str:
    return TOOLS[name](**arguments)


def run_agent(task: str) -> str:
    """Run the tools that the model asks for until it answers."""
    messages = [{"role": "system", "content": SYSTEM_PROMPT}, {"role": "user", "content": task}]
    while True:
        message = call_model(messages)
        if not message.get("tool_calls"):
            return message["content"]
        messages.append(message)
        for call in message["tool_calls"]:
            result = run_tool(call["function"]["name"], json.loads(call["function"]["arguments"]))
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})


if __name__ == "__main__":
    task = sys.argv[1] if len(sys.argv) > 1 else "Book a hotel in Rome."
    print(run_agent(task))
