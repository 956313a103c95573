"""Errors that the user can act on.

The hook imports this module inside the agent, so it may use only the standard library.
"""


class PlayheadError(Exception):
    """An error whose message says what happened and what to do next.

    The command line prints the message and exits with code 2.
    """


class NotFoundError(PlayheadError):
    """The run, step or other record that the user named does not exist."""
