"""A scripted model with a planted fault, for the benchmark of `--prove`. Its argument is the port to listen on.

It calls the tool `work` in each turn but the last, in the right way or in the wrong way, and then answers. One wrong
call spoils the answer. The user's message is a `Script`, so one server plays every run of the benchmark.
"""

import json
import random
import sys
from typing import Any

import msgspec
from msgspec import Struct

from benchmarks.bare import read_body, run_server

TURNS = 30
GOOD_ANSWER = "solved"


class Script(Struct, frozen=True):
    """How the model behaves in one run. Each float is a probability."""

    seed: int
    fault: int
    """The turn in which the recorded run went wrong, from 0."""
    recovery: float
    """That the model gets that turn right when it is asked again."""
    slip: float
    """That it goes wrong in any other turn."""
    luck: float
    """That the answer is right although an earlier turn went wrong."""


def build_message(turn: int, is_right: bool) -> dict[str, Any]:
    if turn == TURNS - 1:
        return {"role": "assistant", "content": GOOD_ANSWER if is_right else "gave up"}
    arguments = json.dumps({"part": turn, "way": "right" if is_right else "wrong"})
    call = {"id": f"call_{turn}", "type": "function", "function": {"name": "work", "arguments": arguments}}
    return {"role": "assistant", "tool_calls": [call]}


def build_completion(message: dict[str, Any]) -> bytes:
    choice = {"message": message, "finish_reason": "tool_calls" if "tool_calls" in message else "stop"}
    usage = {"prompt_tokens": 100, "completion_tokens": 10}
    return json.dumps({"model": "gpt-4o-mini", "choices": [choice], "usage": usage}).encode()


class NoisyModel:
    """An ASGI app that answers Chat Completions."""

    def __init__(self) -> None:
        self._dice: dict[Script, random.Random] = {}

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        body = build_completion(self._take_turn(await read_body(receive)))
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": body})

    def _take_turn(self, request: bytes) -> dict[str, Any]:
        messages = json.loads(request)["messages"]
        script = msgspec.json.decode(messages[0]["content"], type=Script)
        turn = len(messages) // 2
        chance = script.recovery if turn == script.fault else 1 - script.slip
        if turn == TURNS - 1 and b"wrong" in request:
            chance = script.luck
        dice = self._dice.setdefault(script, random.Random(script.seed))
        return build_message(turn, is_right=dice.random() < chance)


if __name__ == "__main__":
    run_server(NoisyModel(), int(sys.argv[1]))
