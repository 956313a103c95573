"""Dotted paths into JSON, such as `self.cache`, and digests of its values.

A hook imports this, so it needs only the standard library.
"""

import hashlib
import json
from collections.abc import Iterable
from typing import Any


def digest_of(value: Any) -> str:
    return "sha256:" + hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def without_paths(document: Any, paths: Iterable[str]) -> Any:
    """The document less what the paths name. A path goes on into each item of a list. The original is not changed."""
    for path in paths:
        document = _without(document, path)
    return document


def _without(document: Any, path: str) -> Any:
    if isinstance(document, list):
        return [_without(item, path) for item in document]
    name, _, rest = path.partition(".")
    if not isinstance(document, dict) or name not in document:
        return document
    if rest:
        return document | {name: _without(document[name], rest)}
    return {key: value for key, value in document.items() if key != name}
