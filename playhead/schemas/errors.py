"""Errors that the user can act on."""


class PlayheadError(Exception):
    """Its text says what happened and what to do next. The command line prints it and exits with 2."""


class NotFoundError(PlayheadError):
    """There is no such run or step."""
