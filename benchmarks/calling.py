"""An agent's side of the benchmarks' calls."""

import contextlib
import http.client
import time
from collections.abc import Iterable
from typing import NamedTuple

from benchmarks.lab import KEY, Relay, Serve

HEADERS = {"content-type": "application/json", "authorization": f"Bearer {KEY}"}


class Called(NamedTuple):
    seconds: float
    size: int  # of the request and the reply


def path_on(relay: Relay) -> str:
    return "/openai/chat/completions" if isinstance(relay, Serve) else "/chat/completions"


def call_in_turn(relay: Relay, requests: Iterable[bytes]) -> list[Called]:
    """On one connection, each as soon as the last has its reply."""
    calls = []
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", relay.port)) as connection:
        for request in requests:
            began = time.perf_counter()
            connection.request("POST", path_on(relay), request, HEADERS)
            body = (reply := connection.getresponse()).read()
            calls.append(Called(time.perf_counter() - began, len(request) + len(body)))
            if reply.status != 200:
                raise RuntimeError(f"{relay.name} answered {reply.status}: {body[:500]!r}")
    return calls
