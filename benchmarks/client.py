"""Sends requests through a relay as an agent would, and times them."""

import contextlib
import http.client
import time
from collections.abc import Iterable
from typing import NamedTuple

from benchmarks.environment import KEY, Relay

HEADERS = {"content-type": "application/json", "authorization": f"Bearer {KEY}"}


class TimedCall(NamedTuple):
    """How long a call took, and the combined size of its request and response in bytes."""

    seconds: float
    size: int


def send_requests(relay: Relay, requests: Iterable[bytes]) -> list[TimedCall]:
    """Send the requests on one connection, each as soon as the previous response has arrived."""
    headers = dict(HEADERS)
    if relay.playhead_key:
        headers["x-playhead-token"] = relay.playhead_key
    calls = []
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", relay.port)) as connection:
        for request in requests:
            start = time.perf_counter()
            connection.request("POST", relay.chat_path, request, headers)
            response = connection.getresponse()
            body = response.read()
            calls.append(TimedCall(time.perf_counter() - start, len(request) + len(body)))
            if response.status != 200:
                raise RuntimeError(f"{relay.name} responded with {response.status}: {body[:500]!r}")
    return calls
