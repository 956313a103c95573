"""Measures the proxy's CPU for one stream, and its memory with a thousand streams open at once."""

import asyncio
import json
from collections.abc import Iterator

import aiohttp

from benchmarks.client import HEADERS
from benchmarks.conversations import agent_loop, build_response, stream_events
from benchmarks.environment import Environment, Relay, Serve, cpu_seconds
from benchmarks.figures import Figure, at_most

_TOKENS = 175  # with its tool call, that makes a response of about 200 events
_ROUNDS = 40
_STREAMS_PER_ROUND = 5
_MANY_STREAMS = 1000


def measure(environment: Environment) -> Iterator[Figure]:
    serve = environment.start_serve("streams")
    yield asyncio.run(_measure_cpu(serve, environment.start_bare_relay()))
    serve.stop()
    serve = environment.start_serve("many")
    yield asyncio.run(_measure_many_streams(serve))
    serve.stop()


async def _measure_cpu(serve: Serve, bare: Relay) -> Figure:
    async with aiohttp.ClientSession() as session:
        await _run_round(session, [serve, bare], 0)  # warms them up
        serve_before = cpu_seconds(serve.process)
        bare_before = cpu_seconds(bare.process)
        for number in range(1, _ROUNDS + 1):
            await _run_round(session, [serve, bare], number)
    streams = _ROUNDS * _STREAMS_PER_ROUND
    serve_ms = (cpu_seconds(serve.process) - serve_before) / streams * 1000
    bare_ms = (cpu_seconds(bare.process) - bare_before) / streams * 1000
    work = "a 200-event stream: CPU of the proxy's process"
    return at_most(work, serve_ms / bare_ms, 1.3, "× bare", detail=f"{serve_ms:.1f} ms against {bare_ms:.1f}")


async def _run_round(session: aiohttp.ClientSession, relays: list[Relay], number: int) -> None:
    """Send a few streams through each relay. Events are 2 ms apart, so each is its own chunk, as with a real model."""
    runs = range(number * _STREAMS_PER_ROUND, (number + 1) * _STREAMS_PER_ROUND)
    requests = [_build_request(run, turn=0) for run in runs]
    for relay in relays:
        await asyncio.gather(*(_stream(session, relay, request, {"x-pause-ms": "2"}) for request in requests))


async def _measure_many_streams(serve: Serve) -> Figure:
    """The provider lets no stream past its first event until all of them are open."""
    requests = [_build_request(run, turn=25) for run in range(_MANY_STREAMS)]
    headers = {"x-pause-ms": "20", "x-open-streams": str(_MANY_STREAMS)}
    peak_memory = 0
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        streams = [_stream(session, serve, request, headers) for request in requests]
        responses = asyncio.gather(*streams, return_exceptions=True)
        while not responses.done():
            peak_memory = max(peak_memory, serve.process.memory_info().rss)
            await asyncio.wait([responses], timeout=0.05)

    errors = 0
    for request, response in zip(requests, responses.result(), strict=True):
        if response != b"".join(stream_events(build_response(request))):
            errors += 1
    serve.wait_until_idle()
    runs = json.loads(serve.fetch(f"/api/runs?limit={_MANY_STREAMS}"))["runs"]
    complete_runs = [run for run in runs if run["usage"]["output_tokens"]]
    dropped = _MANY_STREAMS - len(complete_runs) + serve.health()["dropped"]
    return Figure(
        "1,000 such streams at once, with 100 KB requests",
        f"{errors} errors, {dropped} dropped, the proxy's process at {peak_memory / 1e6:.0f} MB",
        target="none, none, under 250 MB",
        meets_target=errors == 0 and dropped == 0 and peak_memory < 250e6,
    )


def _build_request(run: int, turn: int) -> bytes:
    """Build one turn's request. Its history has no model text, but its task asks for a long response."""
    *_, request = agent_loop(run, stream=True, turns=turn + 1)
    return request.replace(b"say 0 tokens", b"say %d tokens" % _TOKENS)


async def _stream(session: aiohttp.ClientSession, relay: Relay, request: bytes, headers: dict[str, str]) -> bytes:
    url = f"http://127.0.0.1:{relay.port}{relay.chat_path}"
    async with session.post(url, data=request, headers=HEADERS | headers, raise_for_status=True) as response:
        return await response.read()
