"""Reads the address of a team's server from the environment."""

import re
from collections.abc import Mapping
from urllib.parse import urlsplit

from playhead.schemas.errors import PlayheadError

_EXAMPLE = "Set it to the dashboard's URL, such as https://playhead.example.com or http://10.0.0.5:7411."


def find_server_url(environment: Mapping[str, str]) -> str | None:
    """Return the URL in `PLAYHEAD_SERVER`, or None if commands use this machine's store.

    No error quotes the variable, since it may hold a credential by mistake.
    """
    url = environment.get("PLAYHEAD_SERVER", "").strip()
    if not url:
        return None
    if not url.lower().startswith(("http://", "https://")):
        raise PlayheadError(f"PLAYHEAD_SERVER must start with https:// or http://. {_EXAMPLE}")
    try:
        parts = urlsplit(url)
        is_valid = bool(parts.hostname) and parts.port != 0 and url.isprintable() and not re.search(r"\s", parts.netloc)
    except ValueError:
        is_valid = False
    if not is_valid:
        raise PlayheadError(f"PLAYHEAD_SERVER has no valid host and port. {_EXAMPLE}")
    if "@" in parts.netloc:
        raise PlayheadError("PLAYHEAD_SERVER cannot hold a user or a password. Put your key in PLAYHEAD_TOKEN.")

    origin = f"{parts.scheme}://{parts.netloc}"
    if parts.path.strip("/") or parts.query or parts.fragment:
        raise PlayheadError(
            f"PLAYHEAD_SERVER takes no path, since the dashboard is always at the root of its host. Set it to {origin}"
            ", or to the host that serves the dashboard."
        )
    return origin
