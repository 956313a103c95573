"""What the benchmarks' agents and their model say, in OpenAI's chat API. All of it follows from a run and a turn."""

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
TURNS, RESULT_CHARACTERS = 50, 3400  # so requests average 100 KB
_SYSTEM_CHARACTERS, _TOOLS = 6000, 15
_ROOM_FOR_A_TURN, _DOCUMENT_CHARACTERS = 4400, 96_000
_NOT_LIBRARY = {"test", "tests", "idle_test", "site-packages", "encodings", "pydoc_data"}
_TASK = re.compile(rb"Task (\d+): say (\d+) tokens")

Json = dict[str, Any]


@functools.cache
def library() -> str:
    """Some 10 MB of real text that does not repeat, and is on every machine: the standard library's source."""
    root = Path(sysconfig.get_path("stdlib"))
    files = (path for path in sorted(root.rglob("[a-z]*.py")) if _NOT_LIBRARY.isdisjoint(path.relative_to(root).parts))
    return "".join(path.read_text("utf-8", "replace") for path in files)


def passage(run: int, turn: int) -> str:
    start = (_SYSTEM_CHARACTERS + (run * TURNS + turn) * _ROOM_FOR_A_TURN) % (len(library()) - _ROOM_FOR_A_TURN)
    return library()[start : start + _ROOM_FOR_A_TURN]


def tokens_in(text: str) -> list[str]:
    return re.findall(r"\s*(?:[^\W_]{1,7}|\S)", text)


def said(run: int, turn: int, tokens: int) -> Json:
    """So many tokens of text, and a tool call."""
    chance = random.Random(f"{run} {turn}")
    arguments = json.dumps({"path": f"src/module_{chance.randrange(1000)}.py", "line": chance.randrange(2000)})
    call = {"name": f"tool_{turn % _TOOLS}", "arguments": arguments}
    text = tokens and "".join(tokens_in((passage(run, turn) + passage(run, turn + 1))[RESULT_CHARACTERS:])[:tokens])
    calls = [{"id": f"call_{_noise(chance, 24)}", "type": "function", "function": call}]
    return {"role": "assistant", "content": text or None, "tool_calls": calls}


def requests(run: int, tokens: int = 0, stream: bool = False, turns: int = TURNS) -> Iterator[bytes]:
    """An agent loop. Each request repeats the history, and adds the model's turn and the tool's result."""
    fields = {"path": {"type": "string", "description": "The file."}, "line": {"type": "integer"}}
    schema = {"type": "object", "properties": fields, "required": ["path"]}
    tools = [
        {"type": "function", "function": {"name": f"tool_{n}", "description": f"Does job {n}.", "parameters": schema}}
        for n in range(_TOOLS)
    ]
    messages: list[Json] = [
        {"role": "system", "content": library()[:_SYSTEM_CHARACTERS]},
        {"role": "user", "content": task(run, tokens)},
    ]
    options = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    for turn in range(turns):
        yield json.dumps({"messages": messages, "model": MODEL, **options, "tools": tools}).encode()
        message, result = said(run, turn, tokens), passage(run, turn)[:RESULT_CHARACTERS]
        messages += [message, {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": result}]


def documents(run: int) -> Iterator[bytes]:
    """Requests of 100 KB that share no message. Each is a run of its own."""
    for place in range(run * TURNS, (run + 1) * TURNS):
        start = place * 97_003 % (len(library()) - _DOCUMENT_CHARACTERS)
        content = f"{task(place, 0)}\n{library()[start : start + _DOCUMENT_CHARACTERS]}"
        yield json.dumps({"messages": [{"role": "user", "content": content}], "model": MODEL}).encode()


def task(run: int, tokens: int) -> str:
    return f"Task {run}: say {tokens} tokens before each call."


def answer_to(request: bytes) -> Json:
    asked = _TASK.search(request)
    assert asked
    run, turn = int(asked[1]), request.count(b'"tool_call_id"')
    message = said(run, turn, int(asked[2]))
    sent, made = len(request) // 4, int(asked[2]) + 20
    return {
        "id": f"chatcmpl-{_noise(random.Random(f'reply {run} {turn}'), 29)}",
        "object": "chat.completion",
        "created": 1_790_000_000 + run * TURNS + turn,
        "model": f"{MODEL}-2024-07-18",
        "choices": [{"index": 0, "message": message, "logprobs": None, "finish_reason": "tool_calls"}],
        "usage": {"prompt_tokens": sent, "completion_tokens": made, "total_tokens": sent + made},
        "service_tier": "default",
        "system_fingerprint": "fp_51db84afab",
    }


def events_of(answer: Json) -> list[bytes]:
    """A token in each. OpenAI pads each with random letters to hide the token's length, and so does this."""
    chance, message = random.Random(answer["id"]), answer["choices"][0]["message"]
    envelope = {key: value for key, value in answer.items() if key not in ("choices", "usage")}
    envelope["object"] = "chat.completion.chunk"
    [call] = message["tool_calls"]

    def event(delta: Json, token: str = "", finish: str | None = None) -> Json:
        choices = [{"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish}]
        return envelope | {"choices": choices, "usage": None, "obfuscation": _noise(chance, (11 - len(token)) % 16)}

    events = [
        event({"role": "assistant", "content": ""}),
        *(event({"content": token}, token) for token in tokens_in(message["content"] or "")),
        event({"tool_calls": [{"index": 0, **call, "function": call["function"] | {"arguments": ""}}]}),
        *(
            event({"tool_calls": [{"index": 0, "function": {"arguments": token}}]}, token)
            for token in tokens_in(call["function"]["arguments"])
        ),
        event({}, finish="tool_calls"),
        event({}) | {"choices": [], "usage": answer["usage"]},
    ]
    lines = [*(json.dumps(one, separators=(",", ":")) for one in events), "[DONE]"]
    return [f"data: {line}\n\n".encode() for line in lines]


def _noise(chance: random.Random, length: int) -> str:
    return "".join(chance.choices(string.ascii_letters + string.digits, k=length))
