"""What a hooked function raises when Playhead does not let it run."""


class ReplayError(RuntimeError):
    """A replay has nothing to give for a hooked call, and the function was not run."""

    __module__ = "playhead"


class RunStoppedError(RuntimeError):
    """A person has stopped the run, or it has met a limit, and the function was not run."""

    __module__ = "playhead"
