"""Builds the settings from their sources.

Each source overrides the ones before it: the built-in upstreams, the home's `playhead.toml`, the project's file, and
then environment variables and flags.
"""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import msgspec

from playhead.config.home import Home
from playhead.config.notices import check_notice_settings
from playhead.config.validate import STORE_URL_ADVICE, check_shape, check_upstream, check_values, is_store_url
from playhead.formats.files import read_toml
from playhead.schemas.errors import PlayheadError
from playhead.schemas.settings import BUILT_IN_UPSTREAMS, Config, StoreSettings
from playhead.wire.providers.registry import complete_url, offers_makers_apis

_Table = dict[str, Any]
_SERVER_ONLY_STORE_KEYS = ("cluster", "ca_file", "cert_file", "key_file")


def load_config(
    home: Home,
    environment: Mapping[str, str],
    file: Path | None = None,
    upstreams: Mapping[str, str] | None = None,
    inherited: Mapping[str, str] | None = None,
) -> Config:
    """Read and validate the settings. `file` is the project's file, if `--config` names one.

    `upstreams` holds URLs by name from flags, and `inherited` holds URLs from variables such as `OPENAI_BASE_URL`.
    Flags override variables, and both override the files.
    """
    flag_urls = upstreams or {}
    variable_urls = {name: url for name, url in (inherited or {}).items() if name not in flag_urls}
    overrides = _upstreams_table({**variable_urls, **flag_urls})

    # Also apply the overrides before the files, so that a file can configure an upstream whose URL comes from a flag.
    table = _merge(overrides, _upstreams_table(BUILT_IN_UPSTREAMS))
    table = _apply_files(table, home, file)
    # A file may use a built-in name for another API, which the SDK's variable says nothing about.
    variable_urls = {
        name: url for name, url in variable_urls.items() if offers_makers_apis(name, table["upstreams"][name]["url"])
    }
    _drop_keys_of_moved_upstreams(table, variable_urls)
    table = _merge(table, _upstreams_table({**variable_urls, **flag_urls}))
    table = _merge(table, {"store": _read_store_variables(environment)})

    config = msgspec.convert(table, Config)
    _check_server_only_keys(config.store)
    return config


def config_files(home: Home, file: Path | None) -> tuple[Path, Path]:
    """Return the paths of the home's file and the project's file. Either may be missing."""
    return home.config, file or Path("playhead.toml")


def parse_upstream_flags(flags: Sequence[str]) -> dict[str, str]:
    """Turn the values of `--upstream NAME=URL` into URLs by name."""
    upstreams = {}
    for flag in flags:
        name, equals, url = flag.partition("=")
        if not equals or "://" in name:
            raise PlayheadError("--upstream takes NAME=URL, such as local=http://127.0.0.1:8080/v1.")
        url = complete_url(name, url)
        check_upstream(name, url, f"--upstream {name}")
        upstreams[name] = url
    return upstreams


def _upstreams_table(urls: Mapping[str, str]) -> _Table:
    return {"upstreams": {name: {"url": url} for name, url in urls.items()}}


def _apply_files(table: _Table, home: Home, file: Path | None) -> _Table:
    home_file, project_file = config_files(home, file)
    if home_file.exists():
        table = _apply_file(table, read_toml(home_file), home_file)

    has_project_file = file is not None or project_file.exists()
    if has_project_file and project_file.resolve() != home_file.resolve():
        project_table = read_toml(project_file)
        _check_project_scope(project_table, project_file, home_file)
        table = _apply_file(table, project_table, project_file)
    return table


def _check_project_scope(table: _Table, path: Path, home_file: Path) -> None:
    """Refuse the settings that only the home's file may have."""
    if "store" in table:
        raise PlayheadError(
            f"{path}: [store] is shared by all projects, so it is read only from {home_file} "
            "or PLAYHEAD_STORE_URL. Move it there."
        )
    redact = table.get("redact")
    if isinstance(redact, dict) and redact.get("keys") is False:
        raise PlayheadError(f"{path}: a project cannot turn redact.keys off. Move that setting to {home_file}.")


def _apply_file(base: _Table, table: _Table, path: Path) -> _Table:
    """Merge a file's table over the settings so far, and validate the result. Errors name `path`."""
    merged = _merge(base, table)
    if isinstance(table.get("evaluators"), dict):  # Keys of two kinds of evaluator must not be mixed.
        merged["evaluators"] = base.get("evaluators", {}) | table["evaluators"]
    check_shape(merged, Config, path)
    merged["routes"] = _merge_routes(base.get("routes", []), table.get("routes"), path)
    merged["alerts"] = _merge_alerts(base.get("alerts", []), table.get("alerts", []), path)
    if "redact" in base:  # A project can add to the home's redaction, but never remove any of it.
        for key in ("patterns", "presets"):
            combined = [*base["redact"].get(key, ()), *merged["redact"].get(key, ())]
            merged["redact"][key] = list(dict.fromkeys(combined))
    config = msgspec.convert(merged, Config)
    check_values(config, path)
    check_notice_settings(config, path)
    for name, evaluator in table.get("evaluators", {}).items():
        merged["evaluators"][name] = _with_absolute_paths(evaluator, path.absolute().parent)
    return merged


def _with_absolute_paths(evaluator: _Table, folder: Path) -> _Table:
    """Anchor an evaluator's paths at the folder of the file that defines it."""
    if "judge" in evaluator:
        return evaluator
    paths = {"cwd": str(folder / evaluator.get("cwd", ""))}
    if "python" in evaluator:
        paths["python"] = str(folder / evaluator["python"])
    return evaluator | paths


def _merge_routes(earlier: list[_Table], routes: list[_Table] | None, path: Path) -> list[_Table]:
    """Put a file's routes before the earlier ones.

    Earlier routes with a `require` stay in front, so that a project does not accidentally remove a restriction on where
    data may go. A route replaces an earlier route of the same name, and `routes = []` drops all earlier routes.
    """
    if routes is None:
        return earlier
    if not routes:
        return []
    names = _list_unique_names(routes, "routes", path)
    kept = [route for route in earlier if route["name"] not in names]
    boundaries = [route for route in kept if route.get("require")]
    others = [route for route in kept if not route.get("require")]
    return [*boundaries, *routes, *others]


def _merge_alerts(earlier: list[_Table], alerts: list[_Table], path: Path) -> list[_Table]:
    """Add a file's alerts to the earlier ones. An alert replaces an earlier alert of the same name."""
    names = _list_unique_names(alerts, "alerts", path)
    kept = [alert for alert in earlier if alert["name"] not in names]
    return [*kept, *alerts]


def _list_unique_names(tables: list[_Table], plural_noun: str, path: Path) -> list[str]:
    names = [table["name"] for table in tables]
    for name, count in Counter(names).items():
        if count > 1:
            raise PlayheadError(f"{path}: two {plural_noun} are named '{name}'. Rename one.")
    return names


def _drop_keys_of_moved_upstreams(table: _Table, variable_urls: Mapping[str, str]) -> None:
    """Remove the credentials of each upstream that an environment variable points at another host, so that they are
    not used there.
    """
    for name, url in variable_urls.items():
        upstream = table["upstreams"][name]
        if _origin(url) != _origin(upstream["url"]):
            upstream.pop("api_key_env", None)
            upstream.pop("aws_profile", None)


def _origin(url: str) -> tuple[str, str]:
    parts = urlsplit(url)
    return parts.scheme, parts.netloc


def _read_store_variables(environment: Mapping[str, str]) -> _Table:
    """Read the `PLAYHEAD_STORE_*` variables as a `[store]` table."""
    table: _Table = {}
    for key in StoreSettings.__struct_fields__:
        variable = f"PLAYHEAD_STORE_{key.upper()}"
        text = environment.get(variable)
        if not text:
            continue
        try:
            settings = msgspec.convert({key: text}, StoreSettings, strict=False)
        except msgspec.ValidationError as error:
            reason = re.sub(r" - at .*", "", str(error))  # msgspec appends a path that means nothing here.
            raise PlayheadError(f"{variable} has a wrong value. {reason}.") from None
        table[key] = getattr(settings, key)
    if "url" in table and not is_store_url(table["url"]):
        raise PlayheadError(f"PLAYHEAD_STORE_URL {STORE_URL_ADVICE}")
    return table


def _check_server_only_keys(store: StoreSettings) -> None:
    if store.url:
        return
    for key in _SERVER_ONLY_STORE_KEYS:
        if getattr(store, key):
            raise PlayheadError(f"store.{key} is for a ClickHouse server. Set store.url too, or remove it.")


def _merge(base: _Table, top: _Table) -> _Table:
    """Merge nested tables, with `top` winning. The keys of `top` come first, because the first matching price pattern
    wins.
    """
    merged = dict(top)
    for key, base_value in base.items():
        if key not in top:
            merged[key] = base_value
        elif isinstance(base_value, dict) and isinstance(top[key], dict):
            merged[key] = _merge(base_value, top[key])
    return merged
