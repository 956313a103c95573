"""A program that outlives a killed experiment, to end its agents. One left running could spoil the resumed trials.

It reads a process group's id on each line: above zero when the group starts, and below when it has ended.
"""

import contextlib
import os
import signal
import sys


def _main() -> None:
    groups: set[int] = set()
    for group in map(int, sys.stdin):
        groups = groups | {group} if group > 0 else groups - {-group}
    for group in groups:
        with contextlib.suppress(OSError):
            os.killpg(group, signal.SIGKILL)


if __name__ == "__main__":
    _main()
