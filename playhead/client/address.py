"""Reads from the environment which proxy the agent runs under.

Outside Playhead this is all that a hook runs, so it imports almost nothing.
"""

import os


def proxy_url() -> str:
    """Return the proxy's URL, or an empty string outside Playhead.

    A replay names its proxy again in `PLAYHEAD_REPLAY`, because an agent may load its own `PLAYHEAD_URL` from a file.
    """
    return os.environ.get("PLAYHEAD_REPLAY") or os.environ.get("PLAYHEAD_URL", "").strip()


def in_replay() -> bool:
    return bool(os.environ.get("PLAYHEAD_REPLAY"))
