"""A scripted stand-in for a model, so that you can follow docs/tutorial.md without an API key.

It serves the Chat Completions API on 127.0.0.1. The port is 8080, unless you give another as the argument.
"""

import json
import secrets
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def next_message(messages: list[dict]) -> dict:
    """Look for hotels, try them in order, and then say how it went."""
    if messages[0]["content"].startswith("You stand in for a tool"):
        return answer(simulate(messages[-1]["content"].splitlines()[-1]))

    task = next(message["content"] for message in messages if message["role"] == "user")
    results = [message["content"] for message in messages if message["role"] == "tool"]
    if not results:
        city = task.rstrip(".").split()[-1]
        return tool_call("find_hotels", city=city)

    hotels = results[0].split(", ")
    bookings = results[1:]
    if not bookings:
        return tool_call("book_hotel", hotel=hotels[0])
    if bookings[-1].startswith("Booked"):
        return answer(f"You have a room at the {hotels[len(bookings) - 1]}.")

    may_try_another = "try another" in messages[0]["content"]
    if may_try_another and len(bookings) < len(hotels):
        return tool_call("book_hotel", hotel=hotels[len(bookings)])
    return answer("Sorry, I could not book a hotel.")


def simulate(call: str) -> str:
    """Make up the result of a call such as `find_hotels({"city":"Oslo"})`, for `--simulate tools`."""
    name, _, arguments = call.removesuffix(")").partition("(")
    [argument] = json.loads(arguments).values()
    if name == "find_hotels":
        return f"Central {argument}, Old {argument}"
    return f"Booked {argument}"


def answer(text: str) -> dict:
    return {"role": "assistant", "content": text}


def tool_call(name: str, **arguments: str) -> dict:
    function = {"name": name, "arguments": json.dumps(arguments)}
    call = {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


def complete(request: dict) -> dict:
    """Build the response to a Chat Completions request. The token counts are made up."""
    message = next_message(request["messages"])
    finish_reason = "tool_calls" if "tool_calls" in message else "stop"
    return {
        "object": "chat.completion",
        "model": request["model"],
        "choices": [{"index": 0, "message": message, "finish_reason": finish_reason}],
        "usage": {"prompt_tokens": 100 * len(request["messages"]), "completion_tokens": 20},
    }


class Handler(BaseHTTPRequestHandler):
    """Treats every POST as a Chat Completions request."""

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        body = json.dumps(complete(request)).encode()
        self.send_response(200)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


if __name__ == "__main__":
    port = int(sys.argv[1]) if len(sys.argv) > 1 else 8080
    server = ThreadingHTTPServer(("127.0.0.1", port), Handler)
    print(f"The scripted model is at http://127.0.0.1:{server.server_port}/v1", flush=True)
    server.serve_forever()
