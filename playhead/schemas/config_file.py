"""Reads playhead.toml: the home's file, then the project's on top, then flags."""

import difflib
import re
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec import inspect

from playhead.schemas.config import BUILT_IN_UPSTREAMS, Config, is_http_url, upstream_name_problem
from playhead.schemas.errors import PlayheadError
from playhead.schemas.files import read_lines
from playhead.schemas.home import Home
from playhead.schemas.patterns import pattern_problem

Table = dict[str, Any]
_URL_ADVICE = "is not a URL. Write it like http://127.0.0.1:8080/v1."


def load_config(
    home: Home, environment: Mapping[str, str], file: Path | None = None, upstreams: Mapping[str, str] | None = None
) -> Config:
    """`upstreams` are URLs by name from flags or variables, which beat both files."""
    project = file or Path("playhead.toml")
    table: Table = {"upstreams": {name: {"url": url} for name, url in BUILT_IN_UPSTREAMS.items()}}
    table = _with_file(table, home.config) if home.config.exists() else table
    if (file or project.exists()) and project.resolve() != home.config.resolve():
        table = _with_file(table, project, store_belongs_in=home.config)
    table = _merged(table, {"upstreams": {name: {"url": url} for name, url in (upstreams or {}).items()}})
    if url := environment.get("PLAYHEAD_STORE_URL"):
        if not is_http_url(url):
            raise PlayheadError("PLAYHEAD_STORE_URL is not a URL. Write it like http://clickhouse:8123/playhead.")
        table = _merged(table, {"store": {"url": url}})
    return msgspec.convert(table, Config)


def parse_upstream_flags(flags: Sequence[str]) -> dict[str, str]:
    upstreams = {}
    for flag in flags:
        name, equals, url = flag.partition("=")
        if not equals or "://" in name:
            raise PlayheadError("--upstream takes NAME=URL, such as local=http://127.0.0.1:8080/v1.")
        _check_upstream(name, url, f"--upstream {name}")
        upstreams[name] = url
    return upstreams


def _with_file(base: Table, path: Path, store_belongs_in: Path | None = None) -> Table:
    text = "".join(read_lines(path))
    try:
        table = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        pasted = " The file has no-break spaces or curly quotes: retype them." * bool(re.search("[\xa0“”‘’]", text))
        raise PlayheadError(f"{path} is not valid TOML: {error}. Correct that line.{pasted}") from None
    if store_belongs_in and "store" in table:
        raise PlayheadError(
            f"{path}: [store] is shared by all projects, so it is read only from {store_belongs_in} "
            "or PLAYHEAD_STORE_URL. Move it there."
        )
    merged = _merged(base, table)
    _check(merged, inspect.type_info(Config), path, ())
    config = msgspec.convert(merged, Config)
    for name, upstream in config.upstreams.items():
        _check_upstream(name, upstream.url, f"{path}: upstreams.{name}")
    for name, tool in config.tools.items():
        if problem := pattern_problem(tool.error_pattern or ""):
            raise PlayheadError(f"{path}: {_dotted(('tools', name))}.error_pattern {problem}. Correct it.")
    if config.store.url is not None and not is_http_url(config.store.url):
        raise PlayheadError(f"{path}: store.url {_URL_ADVICE}")
    return merged


def _check_upstream(name: str, url: str, place: str) -> None:
    if problem := upstream_name_problem(name):
        raise PlayheadError(f"{place}: {problem}. Choose another name.")
    if not is_http_url(url):
        raise PlayheadError(f"{place}: the url {_URL_ADVICE}")


def _merged(base: Table, top: Table) -> Table:
    """The top's keys come first, since the first price pattern that matches wins."""
    both = top | {key: value for key, value in base.items() if key not in top}
    for key, value in top.items():
        if isinstance(value, dict) and isinstance(base.get(key), dict):
            both[key] = _merged(base[key], value)
    return both


def _check(value: Any, kind: inspect.Type, path: Path, keys: tuple[str, ...]) -> None:
    """Walks the tables itself, because msgspec's errors name neither a table's key nor the nearest valid one."""
    place = f"{path}: {_dotted(keys)}"
    if not isinstance(value, dict):
        raise PlayheadError(f"{place} must be a table. Write it as [{_dotted(keys)}], with its settings below.")
    if isinstance(kind, inspect.DictType):
        for key, item in value.items():
            _check(item, kind.value_type, path, (*keys, key))
        return
    assert isinstance(kind, inspect.StructType)
    fields = {field.name: field for field in kind.fields}
    annotations = {field.name: field.type for field in msgspec.structs.fields(kind.cls)}
    for key, item in value.items():
        here = (*keys, key)
        if key not in fields:
            if len(keys) == 2 and isinstance(item, dict):  # as in [prices.qwen2.5-7b]
                raise PlayheadError(f'{path}: a name with a dot needs quotes, as in [{keys[0]}."{keys[1]}.{key}"].')
            near = difflib.get_close_matches(key.lower(), fields, 1, 0.5)
            advice = f"Did you mean {near[0]}?" if near else f"The keys here are {', '.join(fields)}."
            raise PlayheadError(f"{path}: {_dotted(here)} is not a setting. {advice}")
        if isinstance(fields[key].type, inspect.StructType | inspect.DictType):
            _check(item, fields[key].type, path, here)
            continue
        try:
            msgspec.convert(item, annotations[key])
        except msgspec.ValidationError as error:
            raise PlayheadError(f"{path}: {_dotted(here)} has a wrong value. {error}.") from None
    if missing := [name for name, field in fields.items() if field.required and name not in value]:
        raise PlayheadError(f"{place} lacks {' and '.join(missing)}. Add it.")


def _dotted(keys: tuple[str, ...]) -> str:
    return ".".join(key if re.fullmatch(r"[\w-]+", key) else f'"{key}"' for key in keys)
