"""The images in messages that are safe to show: rasters that came inline, known by their own first bytes."""

import base64
import binascii
import hashlib
import re
from collections.abc import Iterable

from playhead.schemas.messages import MediaPart, Message
from playhead.wire.attachments import media_in

_STARTS = {
    "image/png": re.compile(rb"\x89PNG\r\n\x1a\n"),
    "image/jpeg": re.compile(rb"\xff\xd8\xff"),
    "image/gif": re.compile(rb"GIF8[79]a"),
    "image/webp": re.compile(rb"RIFF....WEBP", re.DOTALL),
}


def image_key(media: MediaPart) -> str | None:
    """None for all else, such as an SVG, which can hold a script, or a URL, which is never fetched."""
    if not (media.data and _type_of(_decoded(media.data[:24]))):
        return None
    return hashlib.sha256(media.data.encode("utf-8", "replace")).hexdigest()[:16]


def find_image(messages: Iterable[Message], key: str) -> tuple[str, bytes] | None:
    """Its type and its bytes."""
    for media in media_in(messages):
        if image_key(media) == key and (kind := _type_of(data := _decoded(media.data or ""))):
            return kind, data
    return None


def _decoded(text: str) -> bytes:
    try:
        return base64.urlsafe_b64decode(text + "==")  # this takes the usual alphabet as well
    except (binascii.Error, ValueError):
        return b""


def _type_of(data: bytes) -> str | None:
    return next((kind for kind, start in _STARTS.items() if start.match(data)), None)
