"""Lets a long-running command stop cleanly."""

import contextlib
import signal
from collections.abc import Callable, Iterator

import typer

from playhead.render.terminal import print_message


def handle_stop_signals(handler: Callable[[int, object], None]) -> None:
    """Call `handler` at SIGINT, SIGTERM and SIGHUP."""
    signal.signal(signal.SIGINT, handler)
    signal.signal(signal.SIGTERM, handler)
    # Windows has no SIGHUP. If it is ignored, as under nohup, it stays ignored.
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal.signal(signal.SIGHUP, handler)


@contextlib.contextmanager
def resumable(advice: str = "Run the same command again to resume.") -> Iterator[None]:
    """Wrap work that saves its progress. At Ctrl-C or SIGTERM, tell the user how to resume, and exit."""
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    try:
        yield
    except KeyboardInterrupt:
        print_message(f"playhead: interrupted. {advice}")
        raise typer.Exit(128 + signal.SIGINT) from None
