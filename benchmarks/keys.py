"""Measures what checking a key costs, against the same server called without one."""

import subprocess
from collections.abc import Iterator
from dataclasses import replace

from benchmarks.environment import PLAYHEAD, Environment, Serve
from benchmarks.figures import Figure, at_most
from benchmarks.relaying import measure_relays

_RUNS = 20


def measure(environment: Environment) -> Iterator[Figure]:
    plain = environment.start_serve("plain")
    keyed = environment.start_serve("keyed")
    keyed = replace(keyed, playhead_key=_create_key(environment, keyed))
    with_key, without = measure_relays([keyed, plain], range(_RUNS + 1))
    detail = f"{with_key.latency_ms:.2f} ms against {without.latency_ms:.2f}"
    ratio = with_key.latency_ms / without.latency_ms
    yield at_most("agent loops: median latency with a key, against without", ratio, 1.05, "×", detail=detail)
    keyed.stop()
    plain.stop()


def _create_key(environment: Environment, serve: Serve) -> str:
    variables = {**environment.variables, "PLAYHEAD_HOME": str(serve.home)}
    command = [PLAYHEAD, "keys", "create", "benchmark", "--project", "benchmark"]
    return subprocess.run(command, env=variables, capture_output=True, text=True, check=True).stdout.strip()
