"""Builds the Chat Completions requests and responses of the benchmarks.

Everything is derived from a run's number and a turn's number, so the client and the provider agree without talking, and
every measurement uses the same bytes.
"""

import functools
import json
import random
import re
import string
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import Any

MODEL = "gpt-4o-mini"
TURNS = 50
_RESULT_LENGTH = 3400  # over 50 turns, this makes the average request 100 KB
_SYSTEM_PROMPT_LENGTH = 6000
_PASSAGE_LENGTH = 4400
_DOCUMENT_LENGTH = 96_000
_TOOL_COUNT = 15
_SKIPPED_FOLDERS = {"test", "tests", "idle_test", "site-packages", "encodings", "pydoc_data"}
_TASK = re.compile(rb"Task (\d+): say (\d+) tokens")

Json = dict[str, Any]


def agent_loop(run: int, tokens: int = 0, stream: bool = False, turns: int = TURNS) -> Iterator[bytes]:
    """Yield the requests of one run. Each repeats the history, and adds the model's last turn and a tool's result.

    `tokens` is how much text the model writes before each tool call.
    """
    tools = [_tool(number) for number in range(_TOOL_COUNT)]
    messages: list[Json] = [
        {"role": "system", "content": corpus()[:_SYSTEM_PROMPT_LENGTH]},
        {"role": "user", "content": _task(run, tokens)},
    ]
    options = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    for turn in range(turns):
        yield json.dumps({"messages": messages, "model": MODEL, **options, "tools": tools}).encode()
        message = _model_message(run, turn, tokens)
        result = passage(run, turn)[:_RESULT_LENGTH]
        messages += [message, {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": result}]


def documents(run: int) -> Iterator[bytes]:
    """Yield 100 KB requests that share no message, so that each is a run of its own."""
    for number in range(run * TURNS, (run + 1) * TURNS):
        start = number * 97_003 % (len(corpus()) - _DOCUMENT_LENGTH)
        content = f"{_task(number, 0)}\n{corpus()[start : start + _DOCUMENT_LENGTH]}"
        yield json.dumps({"messages": [{"role": "user", "content": content}], "model": MODEL}).encode()


def build_response(request: bytes) -> Json:
    """Build the response to one of these requests, without the cost of parsing it."""
    task = _TASK.search(request)
    assert task
    run = int(task[1])
    tokens = int(task[2])
    turn = request.count(b'"tool_call_id"')
    message = _model_message(run, turn, tokens)
    usage = {"prompt_tokens": len(request) // 4, "completion_tokens": tokens + 20}
    return {
        "id": f"chatcmpl-{_random_text(random.Random(f'reply {run} {turn}'), 29)}",
        "object": "chat.completion",
        "created": 1_790_000_000 + run * TURNS + turn,
        "model": f"{MODEL}-2024-07-18",
        "choices": [{"index": 0, "message": message, "logprobs": None, "finish_reason": "tool_calls"}],
        "usage": usage | {"total_tokens": sum(usage.values())},
        "service_tier": "default",
        "system_fingerprint": "fp_51db84afab",
    }


def stream_events(response: Json) -> list[bytes]:
    """Turn a response into a stream with one token in each event.

    OpenAI pads each event with random letters to hide the token's length, and so does this.
    """
    rng = random.Random(response["id"])
    message = response["choices"][0]["message"]
    [call] = message["tool_calls"]
    envelope = {key: value for key, value in response.items() if key not in ("choices", "usage")}
    envelope["object"] = "chat.completion.chunk"

    def event(delta: Json, token: str = "", finish_reason: str | None = None) -> Json:
        choices = [{"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish_reason}]
        padding = _random_text(rng, (11 - len(token)) % 16)
        return envelope | {"choices": choices, "usage": None, "obfuscation": padding}

    events = [event({"role": "assistant", "content": ""})]
    for token in _tokenize(message["content"] or ""):
        events.append(event({"content": token}, token))
    events.append(event({"tool_calls": [{"index": 0, **call, "function": call["function"] | {"arguments": ""}}]}))
    for token in _tokenize(call["function"]["arguments"]):
        events.append(event({"tool_calls": [{"index": 0, "function": {"arguments": token}}]}, token))
    events.append(event({}, finish_reason="tool_calls"))
    events.append(event({}) | {"choices": [], "usage": response["usage"]})
    lines = [json.dumps(data, separators=(",", ":")) for data in events]
    return [f"data: {line}\n\n".encode() for line in [*lines, "[DONE]"]]


@functools.cache
def corpus() -> str:
    """Return the standard library's source: about 10 MB of real text that every machine has."""
    root = Path(sysconfig.get_path("stdlib"))
    files = sorted(root.rglob("[a-z]*.py"))
    kept = [path for path in files if _SKIPPED_FOLDERS.isdisjoint(path.relative_to(root).parts)]
    return "".join(path.read_text("utf-8", "replace") for path in kept)


def passage(run: int, turn: int) -> str:
    """Return the part of the corpus that belongs to one turn. It starts with the tool's result."""
    start = (_SYSTEM_PROMPT_LENGTH + (run * TURNS + turn) * _PASSAGE_LENGTH) % (len(corpus()) - _PASSAGE_LENGTH)
    return corpus()[start : start + _PASSAGE_LENGTH]


def _task(run: int, tokens: int) -> str:
    return f"Task {run}: say {tokens} tokens before each call."


def _tool(number: int) -> Json:
    properties = {"path": {"type": "string", "description": "The file."}, "line": {"type": "integer"}}
    schema = {"type": "object", "properties": properties, "required": ["path"]}
    function = {"name": f"tool_{number}", "description": f"Does job {number}.", "parameters": schema}
    return {"type": "function", "function": function}


def _model_message(run: int, turn: int, tokens: int) -> Json:
    """Build a message that has `tokens` tokens of text and one tool call."""
    rng = random.Random(f"{run} {turn}")
    arguments = json.dumps({"path": f"src/module_{rng.randrange(1000)}.py", "line": rng.randrange(2000)})
    function = {"name": f"tool_{turn % _TOOL_COUNT}", "arguments": arguments}
    call = {"id": f"call_{_random_text(rng, 24)}", "type": "function", "function": function}
    text = None
    if tokens:
        after_result = (passage(run, turn) + passage(run, turn + 1))[_RESULT_LENGTH:]
        text = "".join(_tokenize(after_result)[:tokens])
    return {"role": "assistant", "content": text, "tool_calls": [call]}


def _tokenize(text: str) -> list[str]:
    return re.findall(r"\s*(?:[^\W_]{1,7}|\S)", text)


def _random_text(rng: random.Random, length: int) -> str:
    return "".join(rng.choices(string.ascii_letters + string.digits, k=length))
