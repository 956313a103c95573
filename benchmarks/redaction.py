"""What the default redaction of keys costs, against the same proxy with it turned off."""

from collections.abc import Iterator

from benchmarks import conversations
from benchmarks.figures import Figure
from benchmarks.lab import Lab
from benchmarks.relaying import in_turns

_RUNS = 20


def measure(lab: Lab) -> Iterator[Figure]:
    relays = [lab.serve("redacting"), lab.serve("plain", "\n[redact]\nkeys = false")]
    for work, requests in (
        ("agent loops", conversations.requests),
        ("100 KB that is all new", conversations.documents),
    ):
        on, off = in_turns(relays, range(_RUNS + 1), requests)
        ratios = f"CPU {on.cpu_ms / off.cpu_ms:.2f}×, latency {on.wait_ms / off.wait_ms:.2f}×"
        yield Figure(f"{work}: with the default redaction of keys, against without", ratios)
    for relay in relays:
        relay.stop()
