"""The names of the HTTP headers that Playhead's own parts send to each other.

The hook imports this module inside the agent, so it may use only the standard library.
"""

PREFIX = "x-playhead-"

# Request headers

TOKEN = "x-playhead-token"
"""The proxy's access token."""

GUEST = "x-playhead-guest"
"""Marks a call from another OS user. Such a call may not use the configured API keys."""

WITHIN = "x-playhead-within"
"""The step id of the hooked function that made this call."""

THREAD = "x-playhead-thread"
"""The thread and the asyncio task that made a hooked call."""

HOOK_AGE = "x-playhead-hook-age-ms"
"""How long before a hooked call the hook was attached to its function."""

HOLD = "x-playhead-hold"
"""Says that the caller keeps the connection open while its tool runs."""

SECRETS = "x-playhead-secrets"
"""A JSON list of the credentials that the caller knows to be in the body."""

# Response headers

STEP = "x-playhead-step"
"""The id of the step that records the call."""

MISS = "x-playhead-miss"
"""Marks a replay's response to a request that is not on the tape."""

STOPPED = "x-playhead-stopped"
"""Marks the refusal of a call whose run was stopped or has reached a limit."""

EXIT = "x-playhead-exit"
"""The exit code of a stdio server that ended before it responded."""

DELAY = "x-playhead-delay-ms"
"""How long the hook should wait before it returns a mocked result."""

LIVE = "x-playhead-live"
"""Tells the caller to run its tool. Status 202 alone cannot say so, because a recorded response may have it too."""
