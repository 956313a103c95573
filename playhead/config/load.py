"""Reads playhead.toml: the home's file, then the project's on top, then flags."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import msgspec

from playhead.config.home import Home
from playhead.config.validate import check_shape, dotted, policy_problems
from playhead.formats.files import read_toml
from playhead.schemas.errors import PlayheadError
from playhead.schemas.settings import (
    BUILT_IN_UPSTREAMS,
    Config,
    StoreSettings,
    is_http_url,
    pattern_problem,
    upstream_name_problem,
)

_Table = dict[str, Any]
_URL_ADVICE = "is not a URL. Write it like http://127.0.0.1:8080/v1."
_STORE_ADVICE = (
    "is not a URL of a store. Write it like http://user@clickhouse:8123/playhead, with no query, "
    "and the password in PLAYHEAD_STORE_PASSWORD."
)
_OF_A_SERVER = ("cluster", "ca_file", "cert_file", "key_file")


def load_config(
    home: Home,
    environment: Mapping[str, str],
    file: Path | None = None,
    upstreams: Mapping[str, str] | None = None,
    inherited: Mapping[str, str] | None = None,
) -> Config:
    """`upstreams` and `inherited` are URLs by name, from flags and from variables. Flags win, and files come last."""
    own, project = config_files(home, file)
    inherited = {name: url for name, url in (inherited or {}).items() if name not in (upstreams or {})}
    moved = {"upstreams": {name: {"url": url} for name, url in {**inherited, **(upstreams or {})}.items()}}
    table = _merged(moved, {"upstreams": {name: {"url": url} for name, url in BUILT_IN_UPSTREAMS.items()}})
    table = _with_file(table, own) if own.exists() else table
    if (file or project.exists()) and project.resolve() != own.resolve():
        table = _with_file(table, project, store_belongs_in=own)
    for name, elsewhere in inherited.items():  # a shell's variable must not take a configured key to another host
        if urlsplit(elsewhere)[:2] != urlsplit(table["upstreams"][name]["url"])[:2]:
            table["upstreams"][name].pop("api_key_env", None)
    table = _merged(table, moved)
    config = msgspec.convert(_merged(table, {"store": _store_in(environment)}), Config)
    if not config.store.url and (idle := [key for key in _OF_A_SERVER if getattr(config.store, key)]):
        raise PlayheadError(f"store.{idle[0]} is for a ClickHouse server. Set store.url too, or drop it.")
    return config


def _store_in(environment: Mapping[str, str]) -> _Table:
    table: _Table = {}
    for key in StoreSettings.__struct_fields__:
        if text := environment.get(variable := f"PLAYHEAD_STORE_{key.upper()}"):
            try:
                table[key] = getattr(msgspec.convert({key: text}, StoreSettings, strict=False), key)
            except msgspec.ValidationError as error:
                raise PlayheadError(f"{variable} has a wrong value. {str(error).partition(' - at')[0]}.") from None
    if "url" in table and not _is_store_url(table["url"]):
        raise PlayheadError(f"PLAYHEAD_STORE_URL {_STORE_ADVICE}")
    return table


def _is_store_url(url: str) -> bool:
    """A password's '?', '#' or '/' would move the rest of it into the host or the path, which errors quote."""
    return is_http_url(url) and not re.search(r"[?#]", url) and "@" not in urlsplit(url).path


def config_files(home: Home, file: Path | None) -> tuple[Path, Path]:
    return home.config, file or Path("playhead.toml")


def parse_upstream_flags(flags: Sequence[str]) -> dict[str, str]:
    upstreams = {}
    for flag in flags:
        name, equals, url = flag.partition("=")
        if not equals or "://" in name:
            raise PlayheadError("--upstream takes NAME=URL, such as local=http://127.0.0.1:8080/v1.")
        _check_upstream(name, url, f"--upstream {name}")
        upstreams[name] = url
    return upstreams


def _with_file(base: _Table, path: Path, store_belongs_in: Path | None = None) -> _Table:
    table = read_toml(path)
    if store_belongs_in and "store" in table:
        raise PlayheadError(
            f"{path}: [store] is shared by all projects, so it is read only from {store_belongs_in} "
            "or PLAYHEAD_STORE_URL. Move it there."
        )
    merged = _merged(base, table)
    check_shape(merged, Config, path)
    if store_belongs_in and table.get("redact", {}).get("keys") is False:
        raise PlayheadError(f"{path}: a project cannot turn redact.keys off. Move that setting to {store_belongs_in}.")
    merged["routes"] = _routes(base.get("routes", []), table.get("routes"), path)
    if "redact" in base:  # a project adds to the home's redaction, and never lifts it
        for name in ("patterns", "presets"):
            both = [*base["redact"].get(name, ()), *merged["redact"].get(name, ())]
            merged["redact"][name] = list(dict.fromkeys(both))
    _check_values(msgspec.convert(merged, Config), path)
    return merged


def _routes(base: list[_Table], top: list[_Table] | None, path: Path) -> list[_Table]:
    """The home's routes with `require` stay ahead, so that a project does not lift a data boundary by accident.

    A route of the same name replaces the home's, and `routes = []` drops them all.
    """
    if not top:
        return base if top is None else []
    names = [route["name"] for route in top]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise PlayheadError(f"{path}: two routes are named '{twice}'. Rename one.")
    kept = [route for route in base if route["name"] not in names]
    bounds = [route for route in kept if route.get("require")]
    return [*bounds, *top, *(route for route in kept if route not in bounds)]


def _check_values(config: Config, path: Path) -> None:
    """Raises for what is wrong in spite of having the right type."""
    for number, pattern in enumerate(config.redact.patterns, 1):
        if problem := pattern_problem(pattern):
            raise PlayheadError(f"{path}: redact.patterns[{number}] {problem}. Correct it.")
    if wrong := next(policy_problems(config), None):
        raise PlayheadError(f"{path}: {wrong}")
    for name, upstream in config.upstreams.items():
        _check_upstream(name, upstream.url, f"{path}: upstreams.{name}")
    for name, tool in config.tools.items():
        if problem := pattern_problem(tool.error_pattern or ""):
            raise PlayheadError(f"{path}: {dotted('tools', name)}.error_pattern {problem}. Correct it.")
    if config.store.url is not None and not _is_store_url(config.store.url):
        raise PlayheadError(f"{path}: store.url {_STORE_ADVICE}")


def _check_upstream(name: str, url: str, place: str) -> None:
    if problem := upstream_name_problem(name):
        raise PlayheadError(f"{place}: {problem}. Choose another name.")
    if not is_http_url(url):
        raise PlayheadError(f"{place}: the url {_URL_ADVICE}")


def _merged(base: _Table, top: _Table) -> _Table:
    """The top's keys come first, since the first price pattern that matches wins."""
    both = top | {key: value for key, value in base.items() if key not in top}
    for key, value in top.items():
        if isinstance(value, dict) and isinstance(base.get(key), dict):
            both[key] = _merged(base[key], value)
    return both
