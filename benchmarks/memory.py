"""Measures whether the two processes of `serve` grow over 100,000 calls.

The recorder grows while its caches fill. The two largest take about 130 MB each: one holds the latest 50,000 calls for
linking, and the other holds the findings of recent runs.
"""

from collections.abc import Iterator

from benchmarks.client import send_requests
from benchmarks.conversations import agent_loop
from benchmarks.environment import Environment
from benchmarks.figures import Figure

_CALLS = 100_000
_TURNS = 10
_PERIODS = 5
_MAX_GROWTH = 1.1


def measure(environment: Environment) -> Iterator[Figure]:
    serve = environment.start_serve()
    proxy, recorder = serve.processes
    proxy_sizes = []
    recorder_sizes = []
    for run in range(_CALLS // _TURNS):
        send_requests(serve, agent_loop(run, turns=_TURNS))
        proxy_sizes.append(proxy.memory_info().rss)
        recorder_sizes.append(recorder.memory_info().rss)
        if run % 100 == 0:
            serve.wait_until_idle()
    yield _memory_figure("the proxy", proxy_sizes)
    yield _memory_figure("the recorder", recorder_sizes)


def _memory_figure(name: str, sizes: list[int]) -> Figure:
    """Report the lowest size in the second half of each period, because ClickHouse borrows memory for a merge."""
    period = len(sizes) // _PERIODS
    lows = [min(sizes[end - period // 2 : end]) for end in range(period, len(sizes) + 1, period)]
    megabytes = ", ".join(f"{size / 1e6:.0f}" for size in lows)
    return Figure(
        f"memory of {name}, at each 20,000 of 100,000 calls",
        f"{megabytes} MB, with a peak of {max(sizes) / 1e6:.0f}",
        target="flat",
        meets_target=lows[-1] <= _MAX_GROWTH * lows[0],
    )
