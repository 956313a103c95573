"""A tool loop with no SDK. WEATHER_URL is a plain HTTP tool, HOTELS_URL an MCP server, and `note` a hooked function."""

import itertools
import json
import os
import urllib.request

import playhead

IDS = itertools.count(os.getpid())


def post(url, body):
    request = urllib.request.Request(url, json.dumps(body).encode(), {"content-type": "application/json"})
    with urllib.request.urlopen(request) as response:
        return json.load(response)


def rpc(method, **params):
    id = next(IDS)
    response = post(os.environ["HOTELS_URL"], {"jsonrpc": "2.0", "id": id, "method": method, "params": params})
    assert response["id"] == id
    return response["result"]


def get_weather(city):
    url = os.environ["WEATHER_URL"]
    url += "&" if "?" in url else f"now?appid={os.environ['WEATHER_KEY']}&"
    with urllib.request.urlopen(f"{url}q={city}") as response:
        return response.read().decode()


@playhead.tool
def note(text):
    print("noting")
    return {"noted": text}


rpc("initialize", protocolVersion="2025-06-18")
offered = ["get_weather", "note", *(f"mcp__hotels__{tool['name']}" for tool in rpc("tools/list")["tools"])]
body = {"model": "gpt-4o-mini", "tools": [{"type": "function", "function": {"name": name}} for name in offered]}
messages = [{"role": "user", "content": "Book a hotel in Rome."}]
while True:
    message = post(f"{os.environ['OPENAI_BASE_URL']}/chat/completions", body | {"messages": messages})
    messages.append(message := message["choices"][0]["message"])
    for call in message.get("tool_calls", ()):
        name = call["function"]["name"]
        arguments = json.loads(call["function"]["arguments"])
        if name.startswith("mcp__"):
            result = rpc("tools/call", name=name.split("__")[-1], arguments=arguments)["content"][0]["text"]
        else:
            result = str({"get_weather": get_weather, "note": note}[name](**arguments))
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
    if "tool_calls" not in message:
        print(message["content"])
        break
