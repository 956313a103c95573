"""Lets a long-running command stop cleanly."""

import signal
from collections.abc import Callable


def handle_stop_signals(handler: Callable[[int, object], None]) -> None:
    """Call `handler` at SIGINT, SIGTERM and SIGHUP."""
    signal.signal(signal.SIGINT, handler)
    signal.signal(signal.SIGTERM, handler)
    # Windows has no SIGHUP. If it is ignored, as under nohup, it stays ignored.
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal.signal(signal.SIGHUP, handler)
