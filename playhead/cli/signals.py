"""The signals at which a long command stops."""

import signal
from collections.abc import Callable


def at_stop_signals(stop: Callable[[int, object], None]) -> None:
    """A hangup that is ignored, as under nohup, stays ignored. Windows has none."""
    for name in ("SIGINT", "SIGTERM", "SIGHUP"):
        if (number := getattr(signal, name, None)) and (name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN):
            signal.signal(number, stop)
