"""Why the engine stops short of a verdict."""


class InconclusiveError(Exception):
    """Its text says why."""


class TemporaryError(InconclusiveError):
    """It says nothing of the model's choices, so another try may get further."""
