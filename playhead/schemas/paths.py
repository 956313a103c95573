"""Remove values from JSON by dotted path, such as `self.cache`, and compute digests of JSON values.

The hook imports this module inside the agent, so it may use only the standard library.
"""

import hashlib
import json
from collections.abc import Iterable
from typing import Any


def digest_json(value: Any) -> str:
    """Return a short digest of a JSON value that does not depend on the order of its keys."""
    encoded = json.dumps(value, sort_keys=True).encode()
    return "sha256:" + hashlib.sha256(encoded).hexdigest()[:16]


def without_paths(document: Any, paths: Iterable[str]) -> Any:
    """Return the document without the values that the paths name. The original is not changed.

    A path that reaches a list applies to each item of the list.
    """
    for path in paths:
        document = _without_path(document, path)
    return document


def _without_path(document: Any, path: str) -> Any:
    if isinstance(document, list):
        return [_without_path(item, path) for item in document]
    name, _, rest = path.partition(".")
    if not isinstance(document, dict) or name not in document:
        return document
    if rest:
        return document | {name: _without_path(document[name], rest)}
    return {key: value for key, value in document.items() if key != name}
