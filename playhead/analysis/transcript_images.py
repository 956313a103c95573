"""Finds the attachments that a transcript can safely show as images."""

import base64
import hashlib
import re
from collections.abc import Iterable

from playhead.schemas.messages import MediaPart, Message
from playhead.wire.values import find_media

_IMAGE_SIGNATURES = {
    "image/png": re.compile(rb"\x89PNG\r\n\x1a\n"),
    "image/jpeg": re.compile(rb"\xff\xd8\xff"),
    "image/gif": re.compile(rb"GIF8[79]a"),
    "image/webp": re.compile(rb"RIFF....WEBP", re.DOTALL),
}


def find_image(messages: Iterable[Message], key: str) -> tuple[str, bytes] | None:
    """Return the media type and the bytes of the image that a line's `image` key names."""
    for media in find_media(messages):
        if image_key(media) != key:
            continue
        data = _decode_base64(media.data or "")
        if media_type := _detect_image_type(data):
            return media_type, data
    return None


def image_key(media: MediaPart) -> str | None:
    """Return the key of an inline raster image, or None for any other attachment. An SVG can hold a script, and a URL
    must never be fetched.
    """
    if not media.data or not _detect_image_type(_decode_base64(media.data[:24])):
        return None
    return hashlib.sha256(media.data.encode("utf-8", "replace")).hexdigest()[:16]


def _decode_base64(text: str) -> bytes:
    try:
        return base64.urlsafe_b64decode(text + "==")  # this accepts the standard alphabet too
    except ValueError:
        return b""


def _detect_image_type(data: bytes) -> str | None:
    """Tell an image's type from its first bytes. The type that the sender claimed is not trusted."""
    return next((media_type for media_type, start in _IMAGE_SIGNATURES.items() if start.match(data)), None)
