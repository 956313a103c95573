"""Runs the benchmarks and prints their figures as a Markdown table. Arguments name the parts to run."""

import importlib
import multiprocessing
import os
import platform
import re
import sys
from pathlib import Path

import psutil

from benchmarks.environment import Environment
from playhead.proxy.server import raise_file_limit

PARTS = (
    "relaying",
    "redaction",
    "keys",
    "streams",
    "disk",
    "growth",
    "memory",
    "large_store",
    "large_runs",
    "starting",
    "proving",
)


def main(names: list[str]) -> None:
    for name in names:
        if name not in PARTS:
            sys.exit(f"There is no benchmark '{name}'. Choose among {', '.join(PARTS)}, or name none to run all.")
    print(f"{describe_machine()}\n\n| work | measured | target |\n|---|---|---|", flush=True)
    for name in names or PARTS:
        # Each part gets its own process, because embedded ClickHouse leaves threads and settings behind.
        process = multiprocessing.get_context("fork").Process(target=run_part, args=[name])
        process.start()
        process.join()
        if process.exitcode:
            sys.exit(f"The benchmark '{name}' failed.")


def run_part(name: str) -> None:
    raise_file_limit(2000)  # a thousand streams need a connection on each side
    part = importlib.import_module(f"benchmarks.{name}")
    with Environment() as environment:
        for figure in part.measure(environment):
            print(figure, flush=True)


def describe_machine() -> str:
    memory_gb = psutil.virtual_memory().total / 2**30
    system = f"{platform.system()}, Python {platform.python_version()}"
    return f"{os.cpu_count()} threads of {processor_name()}, {memory_gb:.0f} GB of memory, {system}"


def processor_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    if cpuinfo.exists():
        match = re.search(r"model name\s*: (.*)", cpuinfo.read_text())
        if match:
            return match[1]
    return platform.processor()


main(sys.argv[1:])
