"""Measures what the default redaction of keys costs, against the same proxy with it turned off."""

from collections.abc import Iterator

from benchmarks.conversations import agent_loop, documents
from benchmarks.environment import Environment
from benchmarks.figures import Figure
from benchmarks.relaying import measure_relays

_RUNS = 20
_WORKLOADS = {"agent loops": agent_loop, "100 KB that is all new": documents}


def measure(environment: Environment) -> Iterator[Figure]:
    relays = [environment.start_serve("redacting"), environment.start_serve("plain", "[redact]\nkeys = false")]
    for work, build_requests in _WORKLOADS.items():
        on, off = measure_relays(relays, range(_RUNS + 1), build_requests)
        ratios = f"CPU {on.cpu_ms / off.cpu_ms:.2f}×, latency {on.latency_ms / off.latency_ms:.2f}×"
        yield Figure(f"{work}: with the default redaction of keys, against without", ratios)
    for relay in relays:
        relay.stop()
