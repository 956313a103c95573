"""The exceptions that a hooked function raises when Playhead does not let it run."""


class ReplayError(RuntimeError):
    """A replay has no result to give for a call of a hooked function, so the function did not run.

    The call may be missing from the recording, its recorded result may be impossible to restore, or the replay's proxy
    may be unreachable. Reading an attribute of a replayed exception also raises this if that attribute could not be
    recorded.
    """

    __module__ = "playhead"


class RunStoppedError(RuntimeError):
    """A hooked function did not run, because a person stopped the run or the run reached a limit."""

    __module__ = "playhead"
