"""Which proxy the environment names. It imports next to nothing, since outside Playhead this is all that runs."""

import os


def proxy_url() -> str:
    """A replay names its proxy a second time, since an agent may load a PLAYHEAD_URL of its own over the first."""
    return os.environ.get("PLAYHEAD_REPLAY") or os.environ.get("PLAYHEAD_URL", "").strip()


def in_replay() -> bool:
    return bool(os.environ.get("PLAYHEAD_REPLAY"))
