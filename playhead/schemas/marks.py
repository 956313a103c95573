"""The placeholders that Playhead puts in place of credentials.

The hook imports this module inside the agent, so it may use only the standard library.
"""

REDACTED = "[playhead:redacted]"
"""Replaces a credential in everything that is recorded."""

PLACEHOLDER_KEY = "playhead-offline-replay"
"""Replaces a provider's API key in the environment of a replayed command."""

PLACEHOLDER_AWS_KEY = "PLAYHEADREPLAY"
"""Replaces the id of an AWS access key in the environment of a replayed command."""
