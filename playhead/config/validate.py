"""Checks settings, and explains what is wrong with them.

First a TOML table is checked against the struct that it should become. Suite, experiment and mocks files get this check
too. msgspec would reject the same input, but would not say which key is wrong or suggest the nearest valid one.

Then settings are checked for what types cannot express: URLs, patterns, and how tables fit together. No
message quotes a value that could be a key which the user put in the wrong place.
"""

import difflib
import fnmatch
import re
import types
import typing
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import msgspec
from msgspec import inspect

from playhead.schemas.errors import PlayheadError
from playhead.schemas.events import MAX_NAME_LENGTH
from playhead.schemas.patterns import pattern_problem
from playhead.schemas.projects import check_project_name
from playhead.schemas.settings import (
    FINGERPRINT_LENGTH,
    Config,
    EvaluatorSettings,
    ReadyJudge,
    Route,
    When,
    as_tuple,
    has_required_tags,
    upstream_name_problem,
)
from playhead.schemas.urls import is_http_url
from playhead.wire.providers.registry import PROVIDERS, is_embedding

_Keys = tuple[str | int, ...]


def check_shape(value: Any, expected: Any, path: Path, keys: _Keys = ()) -> None:
    """Raise `PlayheadError` unless the value fits the type `expected`. `keys` lead to the value in the file."""
    expected = _without_none(expected)
    container = typing.get_origin(expected)
    item_types = typing.get_args(expected)
    if container is tuple and _is_struct(item_types[0]):
        _check_list_of_tables(value, item_types[0], path, keys)
    elif container is dict:
        _check_is_table(value, path, keys)
        for key, item in value.items():
            check_shape(item, item_types[1], path, (*keys, key))
    elif _is_struct(expected):
        _check_is_table(value, path, keys)
        _check_struct(value, expected, path, keys)
    else:
        _check_value(value, expected, f"{path}: {format_key_path(*keys)}")


def format_key_path(*keys: str | int) -> str:
    """Write keys as TOML does, such as `prices."gpt-*".input`. A number is a position in a list, from 1."""
    text = ""
    for key in keys:
        if isinstance(key, int):
            text += f"[{key}]"
        elif re.fullmatch(r"[\w-]+", key):
            text += f".{key}"
        else:
            text += f'."{key}"'
    return text.removeprefix(".")


def suggest_name(name: str, known: Collection[str], what: str = "keys here") -> str:
    """Return a sentence that suggests the nearest known name, or else lists them all. `what` is the plural noun for the
    known names.
    """
    # Swapped letters come first: "modle" means "model", although "module" is as close.
    anagrams = [candidate for candidate in known if sorted(candidate) == sorted(name.lower())]
    nearest = anagrams or difflib.get_close_matches(name.lower(), known, n=1, cutoff=0.5)
    if nearest:
        return f"Did you mean {nearest[0]}?"
    if known:
        return f"The {what} are {', '.join(known)}."
    return f"There are no {what}."


def _without_none(expected: Any) -> Any:
    """Return the struct of an optional table. TOML has no null, so a table that is there must fit it."""
    match typing.get_args(expected):
        case (struct, types.NoneType) if _is_struct(struct):
            return struct
    return expected


def _is_struct(expected: Any) -> bool:
    return isinstance(expected, type) and issubclass(expected, msgspec.Struct)


def _check_list_of_tables(value: Any, struct: type[msgspec.Struct], path: Path, keys: _Keys) -> None:
    if not isinstance(value, list):
        name = format_key_path(*keys)
        raise PlayheadError(f"{path}: {name} is a list. Start each one with [[{name}]].")
    for number, item in enumerate(value, 1):
        check_shape(item, struct, path, (*keys, number))


def _check_is_table(value: Any, path: Path, keys: _Keys) -> None:
    if isinstance(value, dict):
        return
    name = format_key_path(*keys)
    example = f"[{name}], with its settings below"
    if len(keys) > 2:  # People write a table this deep inline.
        example = f'{keys[-1]} = {{ key = "value" }}'
    raise PlayheadError(f"{path}: {name} must be a table. Write it as {example}.")


def _check_struct(table: dict[str, Any], struct: type[msgspec.Struct], path: Path, keys: _Keys) -> None:
    fields = {field.name: field for field in msgspec.structs.fields(struct)}
    for key, item in table.items():
        if key not in fields:
            raise PlayheadError(f"{path}: {_explain_unknown_key(key, item, fields, keys)}")
        check_shape(item, fields[key].type, path, (*keys, key))

    missing = [name for name, field in fields.items() if field.required and name not in table]
    if missing:
        raise PlayheadError(f"{path}: {format_key_path(*keys) or 'the file'} lacks {' and '.join(missing)}. Add it.")


def _explain_unknown_key(key: str, item: Any, known: Collection[str], keys: _Keys) -> str:
    # TOML reads [prices.qwen2.5-7b] as a table "5-7b" inside the table "qwen2".
    is_in_named_table = len(keys) == 2 and isinstance(keys[1], str)
    is_typo = bool(difflib.get_close_matches(key, known, n=1, cutoff=0.7))
    if is_in_named_table and isinstance(item, dict) and not is_typo:
        return f'a name with a dot needs quotes, as in [{keys[0]}."{keys[1]}.{key}"].'
    return f"{format_key_path(*keys, key)} is not a setting. {suggest_name(key, known)}"


def _check_value(value: Any, expected: Any, place: str) -> None:
    try:
        msgspec.convert(value, expected)
    except msgspec.ValidationError as error:
        advice = _suggest_value(value, expected, error)
        raise PlayheadError(f"{place} has a wrong value. {error}. {advice}".rstrip()) from None


def _suggest_value(value: Any, expected: Any, error: msgspec.ValidationError) -> str:
    """Return a sentence on how to correct a rejected value, or an empty string."""
    choices = list(dict.fromkeys(_literal_choices(inspect.type_info(expected))))
    items = value if isinstance(value, list) else [value]
    unknown = [item for item in items if isinstance(item, str) and item not in choices]
    if choices and unknown:
        return suggest_name(unknown[0], choices, "choices")
    if "Expected `str" in str(error):
        return "Put it in quotes."
    return ""


def _literal_choices(expected: inspect.Type) -> Iterator[str]:
    """Yield the values of every `Literal` in a type."""
    match expected:
        case inspect.LiteralType():
            yield from map(str, expected.values)
        case inspect.VarTupleType():
            yield from _literal_choices(expected.item_type)
        case inspect.UnionType():
            for member in expected.types:
                yield from _literal_choices(member)


STORE_URL_ADVICE = (
    "is not a URL of a store. Write it like http://user@clickhouse:8123/playhead, with no query, "
    "and put the password in PLAYHEAD_STORE_PASSWORD."
)

VARIABLE_NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_FINGERPRINT = re.compile(rf"[0-9a-fA-F]{{{FINGERPRINT_LENGTH},64}}")
_LIKE_A_READY_JUDGE = re.compile(r"[a-z]+(?:[_-][a-z]+)+")


def check_values(config: Config, path: Path) -> None:
    """Raise `PlayheadError` for the first setting that has the right type but a wrong value."""
    problem = next(_find_problems(config), None)
    if problem:
        raise PlayheadError(f"{path}: {problem}")
    for name, upstream in config.upstreams.items():
        check_upstream(name, upstream.url, f"{path}: upstreams.{name}")


def check_upstream(name: str, url: str, place: str) -> None:
    """Raise `PlayheadError` unless an upstream can have this name and URL. `place` says where they were given."""
    if problem := upstream_name_problem(name):
        raise PlayheadError(f"{place}: {problem}. Choose another name.")
    if not is_http_url(url):
        raise PlayheadError(f"{place}: the url is not a URL. Write it like http://127.0.0.1:8080/v1.")


def is_store_url(url: str) -> bool:
    """Whether this is a usable address of a ClickHouse server.

    A `?`, `#` or `/` in a password would push the rest of the password into the host or the path, which errors quote.
    """
    return is_http_url(url) and not re.search(r"[?#]", url) and "@" not in urlsplit(url).path


def _find_problems(config: Config) -> Iterator[str]:
    for number, pattern in enumerate(config.redact.patterns, 1):
        if problem := pattern_problem(pattern):
            yield f"redact.patterns[{number}] {problem}. Correct it."
    for name, upstream in config.upstreams.items():
        if upstream.api_key_env and not VARIABLE_NAME.fullmatch(upstream.api_key_env):
            setting = format_key_path("upstreams", name, "api_key_env")
            yield f"{setting} takes the name of a variable, not the key. Export the key in that variable."
        for problem in _api_problems(upstream.apis):
            yield f"{format_key_path('upstreams', name, 'api')} {problem}"
    for project in config.budgets.projects:
        try:
            check_project_name(project)
        except PlayheadError as error:
            yield f"under [budgets.projects], {error}"
    for route in config.routes:
        for problem in _route_problems(route, config):
            yield f"the route '{route.name}' {problem}"
    if config.sign_on:
        yield from config.sign_on.find_problems()
    for name, tool in config.tools.items():
        if problem := pattern_problem(tool.error_pattern):
            yield f"{format_key_path('tools', name, 'error_pattern')} {problem}. Correct it."
    for name, evaluator in config.evaluators.items():
        for problem in _evaluator_problems(name, evaluator):
            yield f"{format_key_path('evaluators', name)} {problem}"
    if config.store.url is not None and not is_store_url(config.store.url):
        yield f"store.url {STORE_URL_ADVICE}"


def _evaluator_problems(name: str, evaluator: EvaluatorSettings) -> Iterator[str]:
    if not name.strip() or len(name) > MAX_NAME_LENGTH:
        yield f"needs a name of 1 to {MAX_NAME_LENGTH} characters. Rename it."
    kinds = [kind for kind in ("judge", "python", "command") if getattr(evaluator, kind)]
    if not kinds:
        yield "needs one of judge, python and command. Add one."
    if len(kinds) > 1:
        yield f"has {' and '.join(kinds)}, but can have only one. Make an evaluator of each."
    for key, users in (("model", ["judge"]), ("pass_mark", ["python"]), ("cwd", ["python", "command"])):
        if getattr(evaluator, key) is not None and set(kinds).isdisjoint(users):
            yield f"has {key}, which goes only with {' or '.join(users)}. Remove it."

    if evaluator.judge:
        if not evaluator.model:
            yield 'has a judge but no model. Add one, such as model = "openai/gpt-5-mini".'
        ready_judges = typing.get_args(ReadyJudge)
        if _LIKE_A_READY_JUDGE.fullmatch(evaluator.judge) and evaluator.judge not in ready_judges:
            suggestion = suggest_name(evaluator.judge, ready_judges, "ready judges")
            yield f"has a judge that is neither a question nor a ready judge. {suggestion}"
    if evaluator.python:
        file, _, function = evaluator.python.rpartition(":")
        if not file.endswith(".py") or not function.isidentifier():
            yield 'has a python that is not FILE.py:FUNCTION. Write it like python = "checks.py:polite".'
    if "\0" in "".join([*evaluator.command, evaluator.python or "", evaluator.cwd or ""]):
        yield "has a NUL character, which no path or command can hold. Remove it."


def _route_problems(route: Route, config: Config) -> Iterator[str]:
    for name, count in Counter(route.candidates).items():
        if name not in config.models:
            suggestion = suggest_name(name, config.models, "models")
            yield f"has the candidate '{name}', which is not under [models]. {suggestion}"
        if count > 1:
            yield f"has the candidate '{name}' twice. To try it again, set retries."
    for name in route.weights:
        if name not in route.candidates:
            suggestion = suggest_name(name, route.candidates, "candidates")
            yield f"has a weight for '{name}', which is not one of its candidates. {suggestion}"
    for key in ("weights", "sticky"):
        if getattr(route, key) and route.pick != "weighted":
            yield f'has {key}, which only pick = "weighted" uses. Add that.'
    if all(route.weights.get(name) == 0 for name in route.candidates):
        yield "gives every candidate the weight 0. Raise one."
    for problem in _api_problems(as_tuple(route.when.api)):
        yield f"has a when.api that {problem}"
    if not all(_FINGERPRINT.fullmatch(key) for key in as_tuple(route.when.key)):
        yield (
            "has a when.key that is not a fingerprint. Never write the key itself. This prints its fingerprint: "
            f'printf %s "$KEY" | sha256sum | cut -c1-{FINGERPRINT_LENGTH}'
        )


def _api_problems(apis: Sequence[str]) -> Iterator[str]:
    known = [name for name, provider in PROVIDERS.items() if provider.is_callable]
    for api in apis:
        if api not in known:
            yield f"names an API that Playhead does not know. {suggest_name(api, known, 'choices')}"


def unknown_upstream_errors(config: Config) -> Iterator[str]:
    """Yield a message for each routed model whose upstream does not exist.

    Only commands that start a proxy check this, because other commands do not get the `--upstream` flags that may add
    the upstream.
    """
    routed: set[str] = set()
    for route in config.routes:
        routed.update(route.candidates)
    for name, model in config.models.items():
        if name in routed and model.upstream not in config.upstreams:
            setting = format_key_path("models", name, "upstream")
            suggestion = suggest_name(model.upstream, config.upstreams, "upstreams")
            yield (
                f"{setting} is '{model.upstream}', which is not an upstream. {suggestion} "
                "Add it under [upstreams], or with --upstream NAME=URL."
            )


def route_warnings(config: Config) -> Iterator[str]:
    """Yield a warning for each route that can never send a call.

    These are not errors, because a flag may add the upstream, and a route may be meant to refuse calls.
    """
    for index, route in enumerate(config.routes):
        if earlier := _find_covering_route(route, config.routes[:index]):
            yield f"the route '{route.name}' takes no call, since '{earlier.name}' takes them all first. Swap the two."
        for pattern in as_tuple(route.when.upstream):
            if not fnmatch.filter(config.upstreams, pattern):
                suggestion = suggest_name(pattern, config.upstreams, "upstreams")
                yield f"the route '{route.name}' takes calls to '{pattern}', which is not an upstream. {suggestion}"
        if not any(has_required_tags(config.models[name], route) for name in route.candidates):
            yield f"no candidate of the route '{route.name}' has the tags that it requires, so it refuses every call."


def _find_covering_route(route: Route, earlier_routes: Sequence[Route]) -> Route | None:
    for earlier in earlier_routes:
        if _covers(earlier.when, route.when):
            return earlier
    return None


def _covers(wide: When, narrow: When) -> bool:
    """Whether `wide` matches every call that `narrow` matches."""
    # Embeddings go only to a route that names an API or a model.
    may_take_embeddings = is_embedding(narrow.api) or "embed" in "".join(as_tuple(narrow.model))
    if may_take_embeddings and not wide.api and not wide.model:
        return False
    conditions = [(getattr(wide, key), getattr(narrow, key)) for key in ("model", "upstream", "module", "api", "key")]
    conditions += [(values, narrow.tags.get(tag)) for tag, values in wide.tags.items()]
    return all(_includes(as_tuple(wide_values), as_tuple(narrow_values)) for wide_values, narrow_values in conditions)


def _includes(wide: tuple[str, ...], narrow: tuple[str, ...]) -> bool:
    """Whether one condition allows everything that another condition allows. An empty condition allows everything."""
    if not wide:
        return True
    return bool(narrow) and set(narrow) <= set(wide)
