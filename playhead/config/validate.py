"""What the types of models, routes and the handoff cannot say: how their settings must fit together.

The template of a webhook's body. Values go into its strings once it is parsed, so none can change its shape.

Checks a table of settings against their types. msgspec's own errors name neither a key nor the nearest valid one.
"""

import difflib
import fnmatch
import json
import re
import typing
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec
from msgspec import inspect

from playhead.schemas.errors import PlayheadError
from playhead.schemas.settings import FINGERPRINT_LENGTH, Config, HandoffSettings, Route, When, each, is_http_url, meets

_Keys = tuple[str | int, ...]


def dotted(*keys: str | int) -> str:
    """A number is the place of a table in its list, from 1."""
    parts = (f"[{key}]" if isinstance(key, int) else f".{_quoted(key)}" for key in keys)
    return "".join(parts).removeprefix(".")


def _quoted(key: str) -> str:
    return key if re.fullmatch(r"[\w-]+", key) else f'"{key}"'


def nearest(name: str, known: Collection[str], what: str = "keys here") -> str:
    swapped = [one for one in known if sorted(one) == sorted(name.lower())]  # "modle" is "model", not "module"
    if near := swapped or difflib.get_close_matches(name.lower(), known, 1, 0.5):
        return f"Did you mean {near[0]}?"
    return f"The {what} are {', '.join(known)}." if known else f"There are no {what}."


def check_shape(value: Any, kind: Any, path: Path, keys: _Keys = ()) -> None:
    origin, inner = typing.get_origin(kind), typing.get_args(kind)
    if origin is tuple and _is_table(inner[0]):
        if not isinstance(value, list):
            raise PlayheadError(f"{path}: {dotted(*keys)} is a list. Start each one with [[{dotted(*keys)}]].")
        for number, item in enumerate(value, 1):
            check_shape(item, inner[0], path, (*keys, number))
    elif origin is not dict and not _is_table(kind):
        _check_value(value, kind, f"{path}: {dotted(*keys)}")
    elif not isinstance(value, dict):
        form = f"[{dotted(*keys)}], with its settings below" if len(keys) < 3 else f'{keys[-1]} = {{ key = "value" }}'
        raise PlayheadError(f"{path}: {dotted(*keys)} must be a table. Write it as {form}.")
    elif origin is dict:
        for key, item in value.items():
            check_shape(item, inner[1], path, (*keys, key))
    else:
        _check_table(value, kind, path, keys)


def _is_table(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, msgspec.Struct)


def _check_table(table: dict[str, Any], kind: type[msgspec.Struct], path: Path, keys: _Keys) -> None:
    fields = {field.name: field for field in msgspec.structs.fields(kind)}
    for key, item in table.items():
        if key in fields:
            check_shape(item, fields[key].type, path, (*keys, key))
            continue
        is_near = difflib.get_close_matches(key, fields, 1, 0.7)
        if len(keys) == 2 and isinstance(keys[1], str) and isinstance(item, dict) and not is_near:
            raise PlayheadError(f'{path}: a name with a dot needs quotes, as in [{keys[0]}."{keys[1]}.{key}"].')
        raise PlayheadError(f"{path}: {dotted(*keys, key)} is not a setting. {nearest(key, fields)}")
    if missing := [name for name, field in fields.items() if field.required and name not in table]:
        raise PlayheadError(f"{path}: {dotted(*keys) or 'the file'} lacks {' and '.join(missing)}. Add it.")


def _check_value(value: Any, kind: Any, place: str) -> None:
    try:
        msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        choices = list(dict.fromkeys(_choices(inspect.type_info(kind))))
        given = value if isinstance(value, list) else [value]
        wrong = next((one for one in given if isinstance(one, str) and one not in choices), None)
        advice = f" {nearest(wrong, choices, 'choices')}" if choices and wrong is not None else ""
        advice = advice or " Put it in quotes." * ("Expected `str" in str(error))
        raise PlayheadError(f"{place} has a wrong value. {error}.{advice}") from None


def _choices(kind: inspect.Type) -> Iterator[str]:
    if isinstance(kind, inspect.LiteralType):
        yield from map(str, kind.values)
    elif isinstance(kind, inspect.VarTupleType):
        yield from _choices(kind.item_type)
    elif isinstance(kind, inspect.UnionType):
        for member in kind.types:
            yield from _choices(member)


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


_VARIABLE = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_FINGERPRINT = re.compile(rf"[0-9a-fA-F]{{{FINGERPRINT_LENGTH},64}}")


def policy_problems(config: Config) -> Iterator[str]:
    """None of them quotes a value that may be a key which was put in the wrong place."""
    for name, upstream in config.upstreams.items():
        if upstream.api_key_env and not _VARIABLE.fullmatch(upstream.api_key_env):
            yield f"{dotted('upstreams', name, 'api_key_env')} takes the name of a variable, not the key. Export that."
    for route in config.routes:
        yield from (f"the route '{route.name}' {problem}" for problem in _route_problems(route, config))
    yield from (f"handoff.{problem}" for problem in _handoff_problems(config.handoff))


def unknown_upstreams(config: Config) -> Iterator[str]:
    """Checked only where a proxy starts: other commands do not get the --upstream flags that may add the missing."""
    advice = "Add it under [upstreams], or with --upstream NAME=URL."
    used = {name for route in config.routes for name in route.candidates}
    for name, model in config.models.items():
        if name in used and model.upstream not in config.upstreams:
            near = nearest(model.upstream, config.upstreams, "upstreams")
            yield f"{dotted('models', name, 'upstream')} is '{model.upstream}', which is no upstream. {near} {advice}"


def idle_routes(config: Config) -> Iterator[str]:
    """Warnings, since an upstream may come with a flag, and a route may be meant to refuse."""
    for place, route in enumerate(config.routes):
        if earlier := next((one for one in config.routes[:place] if _covers(one.when, route.when)), None):
            yield f"the route '{route.name}' takes no call, since '{earlier.name}' takes them all first. Swap the two."
        for pattern in each(route.when.upstream):
            if not fnmatch.filter(config.upstreams, pattern):
                near = nearest(pattern, config.upstreams, "upstreams")
                yield f"the route '{route.name}' waits for calls to '{pattern}', which is no upstream. {near}"
        if not any(meets(config.models[name], route) for name in route.candidates):
            yield f"no candidate of the route '{route.name}' has the tags that it requires, so it refuses every call."


def _covers(wide: When, narrow: When) -> bool:
    """Whether `wide` takes every call that `narrow` would."""
    pairs = [(getattr(wide, name), getattr(narrow, name)) for name in ("model", "upstream", "module", "api", "key")]
    pairs += ((wanted, narrow.tags.get(name)) for name, wanted in wide.tags.items())
    may_be_embeddings = narrow.api == "openai-embeddings" or "embed" in "".join(each(narrow.model))
    is_wider = all(not ours or (theirs and set(each(theirs)) <= set(each(ours))) for ours, theirs in pairs)
    return is_wider and not (may_be_embeddings and not (wide.api or wide.model))


def _route_problems(route: Route, config: Config) -> Iterator[str]:
    for name, times in Counter(route.candidates).items():
        if name not in config.models:
            yield f"has the candidate '{name}', which is not under [models]. {nearest(name, config.models, 'models')}"
        if times > 1:
            yield f"has the candidate '{name}' twice. To try it again, set retries."
    for name in route.weights:
        if name not in route.candidates:
            yield f"has a weight for '{name}', which is no candidate. {nearest(name, route.candidates, 'candidates')}"
    if route.pick != "weighted" and (route.weights or route.sticky):
        yield f'has {"weights" if route.weights else "sticky"}, which only pick = "weighted" uses. Add that.'
    if not any(route.weights.get(name, 1) for name in route.candidates):
        yield "gives every candidate the weight 0. Raise one."
    if not all(map(_FINGERPRINT.fullmatch, each(route.when.key))):
        yield (
            "has a when.key that is no fingerprint. Never write the key itself; this makes its fingerprint: "
            f'printf %s "$KEY" | sha256sum | cut -c1-{FINGERPRINT_LENGTH}'
        )


def _handoff_problems(handoff: HandoffSettings) -> Iterator[str]:
    for name, url in (("webhook", handoff.webhook), ("dashboard_url", handoff.dashboard_url)):
        if url and not is_http_url(url):
            yield f"{name} is not a URL. Write it with its https://."
    if handoff.webhook_env and not _VARIABLE.fullmatch(handoff.webhook_env):
        yield "webhook_env takes the name of a variable. For the URL itself, use webhook."
    if handoff.body is not None and (problem := template_problem(handoff.body)):
        yield f"body {problem}"
