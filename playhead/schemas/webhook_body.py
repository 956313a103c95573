"""The template of a webhook's body. Values go into its strings once it is parsed, so none can change its shape."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from playhead.schemas.config_shape import nearest

Template = str | dict[str, Any]

_NAMES = ("id", "run", "kind", "cause", "link", "time", "text")
_PLACEHOLDER = re.compile(r"\{(\w+)\}")


def filled(template: Template, values: Mapping[str, str]) -> Any:
    return _replaced(json.loads(template) if isinstance(template, str) else template, lambda found: values[found[1]])


def template_problem(template: Template) -> str | None:
    try:
        json.dumps(filled(template, dict.fromkeys(_NAMES, "")), allow_nan=False)
    except KeyError as error:
        return f"has {{{error.args[0]}}}, which is no placeholder. {nearest(error.args[0], _NAMES, 'names')}"
    except (ValueError, TypeError, RecursionError) as error:
        return f'is not JSON ({error}). Write it like body = {{ text = "{{text}}" }}.'
    return None


def _replaced(value: Any, replacement: Callable[[re.Match[str]], str]) -> Any:
    if isinstance(value, dict):
        return {key: _replaced(item, replacement) for key, item in value.items()}
    if isinstance(value, list):
        return [_replaced(item, replacement) for item in value]
    return _PLACEHOLDER.sub(replacement, value) if isinstance(value, str) else value
