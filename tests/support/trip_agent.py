"""The `agent.py` of the manual: a tool loop with hooked tools. It has no SDK, so that it starts fast."""

import json
import os
import sys
import urllib.request

import playhead


@playhead.tool
def get_weather(city):
    return "24C and sunny"


@playhead.tool
def book_hotel(city):
    return f"booked {city}"


def run_agent(task):
    tools = {tool.__name__: tool for tool in (get_weather, book_hotel)}
    offered = [{"type": "function", "function": {"name": name, "parameters": {"type": "object"}}} for name in tools]
    messages = [{"role": "system", "content": "You book hotels."}, {"role": "user", "content": task}]
    headers = {"authorization": f"Bearer {os.environ['OPENAI_API_KEY']}", "content-type": "application/json"}
    while True:
        body = json.dumps({"model": "gpt-4o-mini", "messages": messages, "tools": offered}).encode()
        request = urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, headers)
        messages.append(reply := json.load(urllib.request.urlopen(request))["choices"][0]["message"])
        if not reply.get("tool_calls"):
            return reply["content"]
        for call in reply["tool_calls"]:
            name, arguments = call["function"]["name"], json.loads(call["function"]["arguments"])
            if name == os.environ.get("CRASH_AT"):
                raise KeyError(arguments["city"])
            try:
                result = tools[name](**arguments)
            except (RuntimeError, TimeoutError) as error:
                result = f"Error: {error}"
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})


if __name__ == "__main__":
    print(run_agent(sys.argv[1] if len(sys.argv) > 1 else "Book a hotel in Rome if it is warm."))
