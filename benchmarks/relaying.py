"""What a call costs in CPU and in waiting. The relays take turns, so that the machine's mood counts alike for all."""

import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from benchmarks import conversations, peers
from benchmarks.calling import call_in_turn
from benchmarks.figures import Figure, at_most
from benchmarks.lab import Lab, Relay, cpu_of

_RUNS = 40


@dataclass
class Side:
    relay: Relay
    before: float
    waits: list[float] = field(default_factory=list)

    @property
    def cpu_ms(self) -> float:
        return (cpu_of(*self.relay.family) - self.before) / len(self.waits) * 1000

    @property
    def wait_ms(self) -> float:
        return statistics.median(self.waits) * 1000


def measure(lab: Lab) -> Iterator[Figure]:
    """LiteLLM has a round of its own: it is so slow that Playhead's idle time would count for more than its work."""
    bare, serve, nginx = lab.bare(), lab.serve("loops"), peers.nginx(lab)
    base, ours, *others = in_turns([bare, serve, *filter(None, [nginx])], range(_RUNS + 1))
    cpu, wait, bare_cpu = ours.cpu_ms / base.cpu_ms, ours.wait_ms / base.wait_ms, base.cpu_ms
    work, against = "agent loops, 100 KB requests", "{:.2f} ms against {:.2f}".format
    yield at_most(f"{work}: CPU of all processes until stored", cpu, 5, "× bare", 1, against(ours.cpu_ms, bare_cpu))
    yield at_most(f"{work}: median latency", wait, 1.5, "× bare", 2, against(ours.wait_ms, base.wait_ms))
    yield from (_of_a_peer(other, base) for other in others)
    all_new = _ratios(*in_turns([serve, bare], range(_RUNS // 4 + 1), conversations.documents))
    serve.stop()
    base, theirs = in_turns([bare, litellm := peers.litellm(lab)], range(_RUNS // 4 + 1))
    yield _of_a_peer(theirs, base)
    less = theirs.cpu_ms / base.cpu_ms / cpu
    yield Figure("the same: Playhead's CPU against LiteLLM's", f"{less:.0f}× less", "at least 12× less", less >= 12)
    litellm.stop()
    yield Figure("calls with 100 KB that is all new, as with a document", all_new)


def in_turns(
    relays: list[Relay], runs: range, requests_of: Callable[[int], Iterator[bytes]] = conversations.requests
) -> list[Side]:
    """The first run only warms them up."""
    first, *loops = (list(requests_of(run)) for run in runs)
    for relay in relays:
        call_in_turn(relay, first)
        relay.settle()
    sides = [Side(relay, cpu_of(*relay.family)) for relay in relays]
    for requests in loops:
        for side in sides:
            side.waits += [called.seconds for called in call_in_turn(side.relay, requests)]
    for relay in relays:
        relay.settle()
    return sides


def _of_a_peer(peer: Side, base: Side) -> Figure:
    return Figure(f"the same through {peer.relay.name}, which stores nothing", _ratios(peer, base))


def _ratios(side: Side, base: Side) -> str:
    return f"CPU {side.cpu_ms / base.cpu_ms:.1f}× bare, latency {side.wait_ms / base.wait_ms:.1f}× bare"
