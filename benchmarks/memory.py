"""Whether `serve` grows as calls go by."""

from collections.abc import Iterator

from benchmarks import conversations
from benchmarks.calling import call_in_turn
from benchmarks.figures import Figure
from benchmarks.lab import Lab

_CALLS, _TURNS, _LOOKS = 100_000, 10, 5
_FLAT = 1.1


def measure(lab: Lab) -> Iterator[Figure]:
    """Each figure is the least in 10,000 calls, since a merge in ClickHouse takes memory and gives it back."""
    serve, sizes = lab.serve(), list[list[int]]()
    processes = serve.family
    for run in range(_CALLS // _TURNS):
        call_in_turn(serve, conversations.requests(run, turns=_TURNS))
        sizes.append([process.memory_info().rss for process in processes])
        if run % 100 == 0:
            serve.settle()
    share = len(sizes) // _LOOKS
    for name, own in zip(("the proxy", "the recorder"), zip(*sizes, strict=True), strict=True):
        looks = [min(own[end - share // 2 : end]) for end in range(share, len(own) + 1, share)]
        measured = f"{', '.join(f'{size / 1e6:.0f}' for size in looks)} MB, with a peak of {max(own) / 1e6:.0f}"
        yield Figure(
            f"memory of {name}, at each 20,000 of 100,000 calls", measured, "flat", looks[-1] <= _FLAT * looks[0]
        )
