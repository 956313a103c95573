"""Reads from the environment which proxy the agent runs under.

Outside Playhead, a hooked function runs only this module's code, so the module imports almost nothing.
"""

import os


def proxy_url() -> str:
    """Return the proxy's URL, or an empty string outside Playhead.

    A replay names its proxy again in `PLAYHEAD_REPLAY`, because an agent may load its own `PLAYHEAD_URL` from a file.
    """
    return os.environ.get("PLAYHEAD_REPLAY") or os.environ.get("PLAYHEAD_URL", "").strip()


def in_replay() -> bool:
    return bool(os.environ.get("PLAYHEAD_REPLAY"))
