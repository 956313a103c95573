"""The names of the headers that pass between Playhead's own parts. A hook imports this, so it imports nothing."""

PREFIX = "x-playhead-"

STEP = "x-playhead-step"
TOKEN = "x-playhead-token"
GUEST = "x-playhead-guest"  # on a call that another OS user has made, and that may use no configured key
MISS = "x-playhead-miss"
STOPPED = "x-playhead-stopped"  # on a refusal: the run was stopped, or has met a limit
THREAD = "x-playhead-thread"  # on a hooked call: the thread and the task that made it
HOOK_AGE = "x-playhead-hook-age-ms"  # and how long before it the hook was put on its function
WITHIN = "x-playhead-within"  # on a call: the step of the hooked function that made it
EXIT = "x-playhead-exit"  # on a reply over stdio: the server ended with this code before it had answered
DELAY = "x-playhead-delay-ms"  # on the reply to a hooked call: a mock asks the hook to wait first
LIVE = "x-playhead-live"  # on leave to run a tool. A recorded reply may have the status 202 too.
HOLD = "x-playhead-hold"  # the caller keeps the connection open while its tool runs
SECRETS = "x-playhead-secrets"  # a JSON list of the credentials that the caller knows to be in the body
