"""`playhead.ReplayError`."""


class ReplayError(RuntimeError):
    """A replay has nothing to give for a hooked call, and the function was not run."""

    __module__ = "playhead"
