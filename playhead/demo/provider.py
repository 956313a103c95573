"""Serves the script as Chat Completions on loopback, with the delays, limits and outages of a real provider."""

import contextlib
import json
import secrets
import threading
import time
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from playhead.demo.agents import DOWN, SMALL, Json
from playhead.demo.script import ScriptContext, line_for

_BYTES_PER_TOKEN = 4
_LARGEST_REQUEST = 2**24


@contextlib.contextmanager
def scripted_provider() -> Iterator[str]:
    """Its base URL."""
    with _Server(("127.0.0.1", 0), _Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.2,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1"
        finally:
            server.shutdown()


class _Server(ThreadingHTTPServer):
    request_queue_size = 64


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, format: str, *arguments: object) -> None:
        pass

    def do_POST(self) -> None:
        try:
            body = self.rfile.read(min(int(self.headers["content-length"] or 0), _LARGEST_REQUEST))
            status, document = _answer(json.loads(body), len(body), self.headers["x-retry-count"] == "0")
        except (ValueError, LookupError, TypeError, AttributeError):
            status, document = _error(400, "the demo's scripted provider takes only plain Chat Completions requests")
        data = json.dumps(document, ensure_ascii=False).encode("utf-8", "replace")
        with contextlib.suppress(ConnectionError):  # a cancelled call
            self.send_response(status)
            self.send_header("content-type", "application/json")
            self.send_header("content-length", str(len(data)))
            if status == 429:
                self.send_header("retry-after-ms", "600")
            self.end_headers()
            self.wfile.write(data)


def _error(status: int, message: str) -> tuple[int, Json]:
    return status, {"error": {"message": message, "code": status}}


def _answer(request: Json, size: int, is_first_try: bool) -> tuple[int, Json]:
    if request.get("stream"):
        raise ValueError("it does not stream")
    scene = ScriptContext(request)
    if len(scene.results) == 2 and "Lisbon" in scene.task and is_first_try:
        return _error(429, f"Rate limit reached for {request['model']}. Try again in 600 ms.")
    if request["model"] == DOWN or (scene.results and "Athens" in scene.task and not scene.is_small):
        return _error(503, "The model is overloaded.")
    line, finish = line_for(scene), "stop"
    if line.text and len(line.text) > (room := (request.get("max_tokens") or 4096) * _BYTES_PER_TOKEN):
        line.text, finish = line.text[:room], "length"
    message: Json = {"role": "assistant", "content": line.text} | ({"refusal": line.refusal} if line.refusal else {})
    if line.thought:
        message["reasoning_content"] = line.thought
    if line.calls:
        message["tool_calls"], finish = [_call(name, arguments) for name, arguments in line.calls], "tool_calls"
    made = (
        len(f"{line.text or line.refusal or ''}{line.calls or ''}".encode("utf-8", "replace")) // _BYTES_PER_TOKEN + 1
    )
    time.sleep(((0.15 if request["model"] == SMALL else 0.45) + made * 0.003) * line.pace)
    return 200, {
        "id": f"chatcmpl-{secrets.token_hex(8)}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": request["model"],
        "choices": [{"index": 0, "message": message, "finish_reason": finish}],
        "usage": {"prompt_tokens": size // _BYTES_PER_TOKEN, "completion_tokens": made},
    }


def _call(name: str, arguments: Json) -> Json:
    function = {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)}
    return {"id": f"call_{secrets.token_hex(8)}", "type": "function", "function": function}
