"""Measures the CPU and latency of a call through Playhead, against a bare relay, nginx and LiteLLM.

A py-spy profile of the agent loops gave these shares of each process's time:

- The proxy spends over half in uvicorn and aiohttp, as the bare relay does. The search for credentials takes 9%, and
  the journal 6%.
- The recorder spends 39% on reading and linking the request, 21% on reading the response, 15% on summaries and inserts,
  9% on splitting bodies into pieces, 5% on search terms and 3% on reading the journal.

For a request that is all new, over half of the extra time is the search for its parent, and a tenth is search terms.
"""

import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from benchmarks.client import send_requests
from benchmarks.conversations import agent_loop, documents
from benchmarks.environment import Environment, Relay, cpu_seconds
from benchmarks.figures import Figure, at_most
from benchmarks.peers import start_litellm, start_nginx

_RUNS = 40
_FEWER_RUNS = 10


class CallCost(NamedTuple):
    """A relay's mean CPU time and median latency for one call."""

    cpu_ms: float
    latency_ms: float


def measure(environment: Environment) -> Iterator[Figure]:
    bare_relay = environment.start_bare_relay()
    serve = environment.start_serve("loops")
    relays = [bare_relay, serve]
    nginx = start_nginx(environment)
    if nginx:
        relays.append(nginx)
    bare, playhead, *others = measure_relays(relays, range(_RUNS + 1))
    yield from _playhead_figures(playhead, bare)
    for cost in others:
        yield Figure("the same through nginx, which stores nothing", _format_ratios(cost, bare))
    all_new = _format_ratios(*measure_relays([serve, bare_relay], range(_FEWER_RUNS + 1), documents))
    serve.stop()
    yield from _measure_litellm(environment, bare_relay, playhead.cpu_ms / bare.cpu_ms)
    yield Figure("calls with 100 KB that is all new, as with a document", all_new)


def measure_relays(
    relays: Sequence[Relay], runs: range, build_requests: Callable[[int], Iterator[bytes]] = agent_loop
) -> list[CallCost]:
    """Send the same runs through each relay. The first run only warms them up.

    The relays take turns, run by run, so that the machine's load affects them all alike.
    """
    warm_up, *measured_runs = (list(build_requests(run)) for run in runs)
    for relay in relays:
        send_requests(relay, warm_up)
        relay.wait_until_idle()

    cpu_before = {relay.port: cpu_seconds(*relay.processes) for relay in relays}
    latencies: dict[int, list[float]] = {relay.port: [] for relay in relays}
    for requests in measured_runs:
        for relay in relays:
            latencies[relay.port] += [call.seconds for call in send_requests(relay, requests)]
    for relay in relays:
        relay.wait_until_idle()

    costs = []
    for relay in relays:
        cpu = cpu_seconds(*relay.processes) - cpu_before[relay.port]
        seconds = latencies[relay.port]
        costs.append(CallCost(cpu_ms=cpu / len(seconds) * 1000, latency_ms=statistics.median(seconds) * 1000))
    return costs


def _playhead_figures(playhead: CallCost, bare: CallCost) -> Iterator[Figure]:
    work = "agent loops, 100 KB requests"
    detail = f"{playhead.cpu_ms:.2f} ms against {bare.cpu_ms:.2f}"
    ratio = playhead.cpu_ms / bare.cpu_ms
    yield at_most(f"{work}: CPU of all processes until stored", ratio, 5, "× bare", digits=1, detail=detail)
    detail = f"{playhead.latency_ms:.2f} ms against {bare.latency_ms:.2f}"
    ratio = playhead.latency_ms / bare.latency_ms
    yield at_most(f"{work}: median latency", ratio, 1.5, "× bare", detail=detail)


def _measure_litellm(environment: Environment, bare_relay: Relay, playhead_cpu_ratio: float) -> Iterator[Figure]:
    """LiteLLM gets a round of its own. It is so slow that Playhead's idle time would outweigh Playhead's work."""
    relay = start_litellm(environment)
    bare, litellm = measure_relays([bare_relay, relay], range(_FEWER_RUNS + 1))
    relay.stop()
    yield Figure("the same through LiteLLM, which stores nothing", _format_ratios(litellm, bare))
    factor = litellm.cpu_ms / bare.cpu_ms / playhead_cpu_ratio
    yield Figure("the same: Playhead's CPU against LiteLLM's", f"{factor:.0f}× less", "at least 12× less", factor >= 12)


def _format_ratios(cost: CallCost, bare: CallCost) -> str:
    return f"CPU {cost.cpu_ms / bare.cpu_ms:.1f}× bare, latency {cost.latency_ms / bare.latency_ms:.1f}× bare"
