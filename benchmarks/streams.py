"""What streams cost the proxy's process: one at a time in CPU, and a thousand at once in memory."""

import asyncio
import json
from collections.abc import Iterator

import aiohttp

from benchmarks import conversations
from benchmarks.calling import HEADERS, path_on
from benchmarks.figures import Figure, at_most
from benchmarks.lab import Lab, Relay, Serve, cpu_of, fetch

_TOKENS = 175  # with its tool call, a reply is about 200 events
_ROUNDS, _AT_ONCE, _CROWD = 40, 5, 1000


def measure(lab: Lab) -> Iterator[Figure]:
    serve, bare = lab.serve("streams"), lab.bare()
    yield asyncio.run(_cpu(serve, bare))
    serve.stop()
    yield asyncio.run(_crowd(serve := lab.serve("crowd")))
    serve.stop()


async def _cpu(serve: Serve, bare: Relay) -> Figure:
    """The events come 2 ms apart, so that each is a chunk of its own, as a model's are."""
    relays, before = (serve, bare), list[float]()
    async with aiohttp.ClientSession() as session:
        for round in range(_ROUNDS + 1):
            requests = [_request(round * _AT_ONCE + place, turn=0) for place in range(_AT_ONCE)]
            for relay in relays:
                await asyncio.gather(*(_stream(session, relay, one, {"x-pause-ms": "2"}) for one in requests))
            before = before or [cpu_of(relay.process) for relay in relays]
    ours, base = ((cpu_of(one.process) - was) / _ROUNDS / _AT_ONCE for one, was in zip(relays, before, strict=True))
    beside = f"{ours * 1000:.1f} ms against {base * 1000:.1f}"
    return at_most("a 200-event stream: CPU of the proxy's process", ours / base, 1.3, "× bare", 2, beside)


async def _crowd(serve: Serve) -> Figure:
    """The provider lets no stream past its first event until all are open."""
    requests, peak = [_request(run, turn=25) for run in range(_CROWD)], 0
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        pace = {"x-pause-ms": "20", "x-crowd": str(_CROWD)}
        streams = asyncio.gather(*(_stream(session, serve, one, pace) for one in requests), return_exceptions=True)
        while not streams.done():
            peak = max(peak, serve.process.memory_info().rss)
            await asyncio.wait([streams], timeout=0.05)
    sent = (b"".join(conversations.events_of(conversations.answer_to(request))) for request in requests)
    errors = sum(got != wanted for got, wanted in zip(streams.result(), sent, strict=True))
    serve.settle()
    runs = json.loads(fetch(f"{serve.dashboard}/api/runs?limit={_CROWD}"))["runs"]
    lost = _CROWD - sum(bool(run["usage"]["output_tokens"]) for run in runs) + serve.health()["dropped"]
    return Figure(
        "1,000 such streams at once, with 100 KB requests",
        f"{errors} errors, {lost} dropped, the proxy's process at {peak / 1e6:.0f} MB",
        "none, none, under 250 MB",
        not errors and not lost and peak < 250e6,
    )


def _request(run: int, turn: int) -> bytes:
    *_, last = conversations.requests(run, _TOKENS if turn == 0 else 0, stream=True, turns=turn + 1)
    return last.replace(b"say 0 tokens", b"say %d tokens" % _TOKENS)


async def _stream(session: aiohttp.ClientSession, relay: Relay, request: bytes, pace: dict[str, str]) -> bytes:
    url = f"http://127.0.0.1:{relay.port}{path_on(relay)}"
    async with session.post(url, data=request, headers=HEADERS | pace, raise_for_status=True) as reply:
        return await reply.read()
