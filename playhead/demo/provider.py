"""Serves the scripted model as a Chat Completions API, with the delays, limits and outages of a real provider."""

import contextlib
import json
import secrets
import threading
import time
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from playhead.demo.chat import OVERLOADED_MODEL, SMALL_MODEL, Json
from playhead.demo.script import ScriptContext, ScriptedReply, scripted_reply

_BYTES_PER_TOKEN = 4
_MAX_REQUEST_BYTES = 2**24
_DEFAULT_MAX_TOKENS = 4096

_SMALL_MODEL_DELAY_SECONDS = 0.15
_LARGE_MODEL_DELAY_SECONDS = 0.45
_SECONDS_PER_TOKEN = 0.003


@contextlib.contextmanager
def run_scripted_provider() -> Iterator[str]:
    """Run the provider on a free loopback port, and yield its base URL."""
    with _ProviderServer(("127.0.0.1", 0), _ProviderHandler) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.2}, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1"
        finally:
            server.shutdown()


class _ProviderServer(ThreadingHTTPServer):
    """A server with a listen queue that is long enough for the demo's parallel calls."""

    request_queue_size = 64


class _ProviderHandler(BaseHTTPRequestHandler):
    """Treats every POST as a Chat Completions request."""

    def do_POST(self) -> None:
        try:
            length = min(int(self.headers["content-length"] or 0), _MAX_REQUEST_BYTES)
            body = self.rfile.read(length)
            status, response = _respond(body, is_first_try=self.headers["x-retry-count"] == "0")
        except (ValueError, LookupError, TypeError, AttributeError):
            status, response = _error(400, "the demo's scripted provider takes only plain Chat Completions requests")
        with contextlib.suppress(ConnectionError):  # the client cancelled the call
            self._send_json(status, response)

    def _send_json(self, status: int, response: Json) -> None:
        body = json.dumps(response, ensure_ascii=False).encode("utf-8", "replace")
        self.send_response(status)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(body)))
        if status == 429:
            self.send_header("retry-after-ms", "600")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *arguments: object) -> None:
        """Log nothing."""


def _respond(body: bytes, is_first_try: bool) -> tuple[int, Json]:
    """Return the status and the response for a request: one of the planned failures, or else a completion."""
    request = json.loads(body)
    if request.get("stream"):
        raise ValueError("the scripted provider does not stream")
    context = ScriptContext(request)

    if "Lisbon" in context.task and len(context.tool_results) == 2 and is_first_try:
        return _error(429, f"Rate limit reached for {request['model']}. Try again in 600 ms.")
    fails_for_athens = "Athens" in context.task and context.tool_results and not context.is_small_model
    if request["model"] == OVERLOADED_MODEL or fails_for_athens:
        return _error(503, "The model is overloaded.")
    return 200, _complete(request, scripted_reply(context), input_tokens=len(body) // _BYTES_PER_TOKEN)


def _error(status: int, message: str) -> tuple[int, Json]:
    return status, {"error": {"message": message, "code": status}}


def _complete(request: Json, reply: ScriptedReply, input_tokens: int) -> Json:
    """Build the completion for a reply, after as long as a model would take to write it."""
    finish_reason = "stop"
    max_length = (request.get("max_tokens") or _DEFAULT_MAX_TOKENS) * _BYTES_PER_TOKEN
    if reply.text and len(reply.text) > max_length:
        reply.text = reply.text[:max_length]
        finish_reason = "length"
    if reply.calls:
        finish_reason = "tool_calls"

    output_tokens = _count_output_tokens(reply)
    delay = _SMALL_MODEL_DELAY_SECONDS if request["model"] == SMALL_MODEL else _LARGE_MODEL_DELAY_SECONDS
    time.sleep((delay + output_tokens * _SECONDS_PER_TOKEN) * reply.delay_factor)
    return {
        "id": f"chatcmpl-{secrets.token_hex(8)}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": request["model"],
        "choices": [{"index": 0, "message": _build_message(reply), "finish_reason": finish_reason}],
        "usage": {"prompt_tokens": input_tokens, "completion_tokens": output_tokens},
    }


def _count_output_tokens(reply: ScriptedReply) -> int:
    output = reply.text or reply.refusal or ""
    if reply.calls:
        output += str(reply.calls)
    return len(output.encode("utf-8", "replace")) // _BYTES_PER_TOKEN + 1


def _build_message(reply: ScriptedReply) -> Json:
    message: Json = {"role": "assistant", "content": reply.text}
    if reply.refusal:
        message["refusal"] = reply.refusal
    if reply.reasoning:
        message["reasoning_content"] = reply.reasoning
    if reply.calls:
        message["tool_calls"] = [_build_tool_call(name, arguments) for name, arguments in reply.calls]
    return message


def _build_tool_call(name: str, arguments: Json) -> Json:
    function = {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)}
    return {"id": f"call_{secrets.token_hex(8)}", "type": "function", "function": function}
