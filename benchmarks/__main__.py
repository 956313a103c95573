"""Prints the table of docs/performance.md. Names as arguments choose parts of it."""

import importlib
import multiprocessing
import os
import platform
import re
import sys
from pathlib import Path

import psutil

from benchmarks.lab import Lab
from playhead.proxy.server import make_room

PARTS = ("relaying", "redaction", "streams", "disk", "growth", "memory", "large_store", "large_runs", "starting")


def hardware() -> str:
    listed = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    named = re.search(r"model name\s*: (.*)", listed)
    memory = f"{psutil.virtual_memory().total / 2**30:.0f} GB of memory"
    system = f"{platform.system()}, Python {platform.python_version()}"
    return f"{os.cpu_count()} threads of {named[1] if named else platform.processor()}, {memory}, {system}"


def take(name: str) -> None:
    """Each part has a process of its own, since embedded ClickHouse leaves threads and settings behind."""
    make_room(2000)  # open files, for a thousand streams on both sides
    with Lab() as lab:
        for figure in importlib.import_module(f"benchmarks.{name}").measure(lab):
            print(figure, flush=True)


def main(names: list[str]) -> None:
    if unknown := set(names) - set(PARTS):
        sys.exit(f"there is no benchmark '{min(unknown)}'. Choose among {', '.join(PARTS)}, or name none for all.")
    print(f"{hardware()}\n\n| work | measured | target |\n|---|---|---|", flush=True)
    for name in names or PARTS:
        (part := multiprocessing.get_context("fork").Process(target=take, args=[name])).start()
        part.join()
        if part.exitcode:
            sys.exit(f"the benchmark '{name}' broke off.")


main(sys.argv[1:])
