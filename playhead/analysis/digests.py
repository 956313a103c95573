"""Short hashes. Several are stored with every step and none compresses, so they are no longer than they need be."""

import hashlib


def hashed(*parts: bytes) -> bytes:
    return hashlib.sha256(b"\0".join(parts)).digest()[:10]


def named(*names: str | None) -> bytes:
    return hashed("\0".join([name or "" for name in names]).encode("utf-8", "surrogatepass"))


def label(*names: str | None) -> str:
    """For what is compared within one run, or typed by a person."""
    return named(*names).hex()[:12]
