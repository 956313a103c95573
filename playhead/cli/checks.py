"""The checks that `playhead doctor` runs. They send no API key, and make no call that could cost money."""

import asyncio
import contextlib
import os
import shutil
import stat
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Literal
from urllib.parse import unquote, urlsplit

import httpx2
from msgspec import Struct

from playhead.analysis.formatting import format_count
from playhead.cli.options import ListenFlags, SettingsFlags
from playhead.cli.server import ListenOptions
from playhead.config.home import Home
from playhead.config.load import config_files
from playhead.config.validate import route_warnings
from playhead.journal.folder import JournalFolder
from playhead.journal.reader import Backlog, oldest_unstored
from playhead.proxy.access import is_loopback
from playhead.proxy.admission import HEALTH, LocalServer
from playhead.proxy.http_client import describe_http_error, open_http_client
from playhead.proxy.server import listen
from playhead.proxy.settings import Settings
from playhead.recorder.telemetry.exporter import find_endpoint, find_protocol_problem, wants_content
from playhead.render.terminal import format_local_time
from playhead.schemas.errors import PlayheadError
from playhead.schemas.exchange import now
from playhead.schemas.settings import BEDROCK_IN_ANY_REGION, BUILT_IN_UPSTREAMS, Config
from playhead.schemas.urls import is_http_url
from playhead.session.dotenv import Dotenv, find_dotenv
from playhead.session.environment import SDKS, url_in
from playhead.store.connection import connect, open_server_without_database
from playhead.store.database import ClickHouse, StoreError, from_microseconds
from playhead.store.migrate import (
    check_privileges,
    check_version,
    check_writable,
    get_applied_migrations,
    load_migrations,
    migrate,
)
from playhead.store.owner import RemoteDatabase, get_dashboard_url

_TIMEOUT_SECONDS = 5
_MB = 2**20
_GB = 2**30
_STORE_WITHIN = timedelta(minutes=1)
_WARN_OF_DROPS_FOR = timedelta(days=7)

# For each variable that switches a client to another cloud: the client, and the base URL that it then ignores.
_CLOUD_SWITCHES = {
    "CLAUDE_CODE_USE_BEDROCK": ("Claude Code", "ANTHROPIC_BASE_URL"),
    "CLAUDE_CODE_USE_VERTEX": ("Claude Code", "ANTHROPIC_BASE_URL"),
    "CLAUDE_CODE_USE_FOUNDRY": ("Claude Code", "ANTHROPIC_BASE_URL"),
    "GOOGLE_GENAI_USE_VERTEXAI": ("google-genai", "GOOGLE_GEMINI_BASE_URL"),
    "GOOGLE_GENAI_USE_ENTERPRISE": ("google-genai", "GOOGLE_GEMINI_BASE_URL"),
}


class Check(Struct, frozen=True):
    """The result of one check, which is one line of the report."""

    topic: str
    """What was checked, such as `store` or `upstreams`."""
    state: Literal["ok", "warning", "problem"]
    """Only a `problem` makes `doctor` exit with 1."""
    message: str
    """What Playhead found, and what to do about it."""


def run_checks(listen_flags: ListenFlags, settings: SettingsFlags, offline: bool) -> Iterator[Check]:
    """Run all checks, and yield each result as soon as it is known."""
    home = Home.find(os.environ)
    config = None
    try:
        config = settings.load(home)
        yield from check_settings(config, config_files(home, settings.config_file), os.environ)
    except (PlayheadError, OSError) as error:
        yield Check("settings", "problem", str(error))

    serve_port = _find_running_serve(home, listen_flags.host)
    if serve_port:
        yield _describe_running_serve(home, serve_port)
    else:
        yield from _catch_errors("ports", check_ports(listen_flags, has_sign_on=bool(config and config.sign_on)))

    if config is not None:  # without the settings, these would check the wrong things
        yield from _catch_errors("home", check_home(home, config))
        yield from _catch_errors("journal", check_journal(home, config, is_served=bool(serve_port)))
        yield from _catch_errors("store", check_store(home, config))
        if not offline:
            yield from _catch_errors("upstreams", check_upstreams(config))

    yield from _catch_errors("telemetry", check_collector(os.environ, offline))
    variables = VariableChecker(os.environ, find_dotenv([], Path()), serve_port or listen_flags.port)
    yield from _catch_errors("variables", variables.check())


def _catch_errors(topic: str, checks: Iterator[Check]) -> Iterator[Check]:
    """Report an error that interrupts a topic's checks as a problem, so that the other topics still run."""
    try:
        yield from checks
    except (PlayheadError, OSError) as error:
        yield Check(topic, "problem", str(error))


def check_settings(config: Config, files: Iterable[Path], environment: Mapping[str, str]) -> Iterator[Check]:
    """Report which files were read, the routes that have no effect, and the variables that are named but not set."""
    upstreams_without_key = Settings.live(config, environment).keyless

    paths = dict.fromkeys(file.resolve() for file in files)
    existing = [str(path) for path in paths if path.exists()]
    if existing:
        yield Check("settings", "ok", f"read {' and '.join(existing)}")
    else:
        yield Check("settings", "ok", "there is no playhead.toml, so the defaults apply")

    for warning in route_warnings(config):
        yield Check("settings", "warning", warning)
    key_variables = [config.upstreams[name].api_key_env for name in upstreams_without_key]
    webhook_variables: list[str | None] = []
    for webhook in [config.handoff, *config.alerts]:
        webhook_variables += [webhook.webhook_env, webhook.secret_env]
    for variable in dict.fromkeys([*key_variables, *webhook_variables]):
        if variable and not environment.get(variable, "").strip():
            yield Check("settings", "warning", f"the settings name the variable {variable}, which is not set")


def _find_running_serve(home: Home, default_host: str) -> int | None:
    """Return the proxy port of this home's `serve`, if it is running and healthy."""
    server = LocalServer.find(home)
    if server is None:
        return None
    host = urlsplit(get_dashboard_url(home)).hostname or default_host
    try:
        url = httpx2.URL(scheme="http", host=host, port=server.port, path=HEALTH)
        # The server is on this machine, so ignore any HTTP proxy and any .netrc.
        response = httpx2.get(url, timeout=_TIMEOUT_SECONDS, trust_env=False, follow_redirects=False)
    except (httpx2.HTTPError, httpx2.InvalidURL):
        return None
    return server.port if response.status_code == 200 else None


def _describe_running_serve(home: Home, port: int) -> Check:
    message = f"`playhead serve` is running on port {port}"
    if home.owner_file.exists():
        message += f", with its dashboard at {get_dashboard_url(home)}"
    return Check("ports", "ok", message)


def check_ports(flags: ListenFlags, has_sign_on: bool) -> Iterator[Check]:
    """Check that `serve` would accept these flags, and could listen on both ports."""
    try:
        ListenOptions.from_flags(flags, has_sign_on)
    except PlayheadError as error:
        yield Check("ports", "problem", " ".join(str(error).split()))
        return

    # The first port stays open while the second is tried, in case they are the same.
    with contextlib.ExitStack() as sockets:
        for flag, port in (("--port", flags.port), ("--dashboard-port", flags.dashboard_port)):
            try:
                sockets.enter_context(listen(flags.host, port, flag))
            except PlayheadError as error:
                yield Check("ports", "problem", str(error))
            else:
                yield Check("ports", "ok", f"{flag} {port} is free")


def check_home(home: Home, config: Config) -> Iterator[Check]:
    """Check that the data folder is writable, has room, and is private."""
    home.create()
    if not os.access(home.journal, os.W_OK):
        raise PlayheadError(f"{home.journal} is not writable. Change its owner, or set another PLAYHEAD_HOME.")

    free = shutil.disk_usage(home.path).free
    if free < _GB:
        message = f"{home.path} has only {_format_size(free)} free. On a full disk, Playhead cannot record calls."
        yield Check("home", "warning", message)
    else:
        yield Check("home", "ok", f"{home.path} has {_format_size(free)} free")

    for path in _exposed_paths(home, config):
        yield Check("home", "warning", f"other users can read {path}. Run `chmod go-rwx` on it.")


def _exposed_paths(home: Home, config: Config) -> list[Path]:
    """Return the files and folders with private data that other users of this machine can read."""
    others_can_enter = home.path.stat().st_mode & (stat.S_IXGRP | stat.S_IXOTH)
    if sys.platform == "win32" or not others_can_enter:
        return []

    private = [home.journal, home.store]
    has_password = config.store.password or "@" in (config.store.url or "")
    if has_password and home.config.is_file() and b"[store" in home.config.read_bytes():
        private.append(home.config)
    return [path for path in private if path.exists() and path.stat().st_mode & (stat.S_IRGRP | stat.S_IROTH)]


def _format_size(size: float) -> str:
    if size >= _GB:
        return f"{size / _GB:,.1f} GB"
    return f"{size / _MB:,.1f} MB"


def check_journal(home: Home, config: Config, is_served: bool) -> Iterator[Check]:
    """Check that the journal has room, that `serve` is storing its entries, and that nothing was lost."""
    folder = JournalFolder(home.journal)
    yield _check_journal_size(folder, config.journal.max_bytes)

    oldest = oldest_unstored(folder) if is_served else None
    if oldest and _is_overdue(home, from_microseconds(oldest)):
        since = format_local_time(from_microseconds(oldest))
        message = f"`playhead serve` has stored nothing since {since}. Its dashboard and its log give the reason."
        yield Check("journal", "problem", message)

    drops = folder.drops()
    if drops.last:
        calls = format_count(drops.count, "call")
        message = f"{calls} could not be recorded, the last at {format_local_time(drops.last)}: {drops.why}"
        is_recent = now() - drops.last < _WARN_OF_DROPS_FOR
        yield Check("journal", "warning" if is_recent else "ok", message)

    if damaged := folder.count_damaged():
        yield Check("journal", "warning", f"{damaged:,} damaged entries were set aside in {folder.damaged}")


def _check_journal_size(folder: JournalFolder, max_bytes: int) -> Check:
    size = folder.size()
    pending = Backlog(folder).pending()
    usage = f"{_format_size(size)} of {_format_size(max_bytes)} used, with {pending:,} entries waiting to be stored"
    if size >= max_bytes:
        return Check("journal", "problem", f"{usage}. It is full, so Playhead cannot record calls.")
    if size >= max_bytes // 2:
        return Check("journal", "warning", f"{usage}. Once it is full, Playhead cannot record calls.")
    return Check("journal", "ok", usage)


def _is_overdue(home: Home, written_at: datetime) -> bool:
    """Return whether `serve` should have stored an entry by now.

    A `serve` that has just started gets time for the entries of earlier commands, however old they are.
    """
    try:
        started_at = datetime.fromtimestamp(home.proxy_file.stat().st_mtime, UTC)
    except OSError:  # it has just stopped
        return False
    return now() - max(written_at, started_at) > _STORE_WITHIN


def check_store(home: Home, config: Config) -> Iterator[Check]:
    """Check that the store responds, and can be migrated and written to.

    A store that is in use is not migrated, so a newer Playhead can check it before the instances are upgraded.
    """
    try:
        state = _inspect_store(home, config)
    except StoreError as error:
        if "UNKNOWN_DATABASE" not in str(error):  # ClickHouse's name for the error
            raise
        _check_database_can_be_created(config)
        yield Check("store", "warning", "the server has no such database yet. `playhead serve` will create it.")
        return

    owner = RemoteDatabase.find(home)
    if owner and not owner.is_storing():
        message = "`playhead serve` cannot write to the store. Its dashboard and its log give the reason."
        yield Check("store", "problem", message)
        return

    keep_days = config.store.keep_days
    retention = f"kept for {format_count(keep_days, 'day')}" if keep_days else "kept forever"
    runs = format_count(state.runs, "run")
    yield Check("store", "ok", f"ClickHouse {state.version} ({state.location}) has {runs}, {retention}")
    if state.pending_migrations:
        migrations = format_count(state.pending_migrations, "migration")
        yield Check("store", "warning", f"the next command that opens the store will apply {migrations}")
    if config.store.cluster:
        yield Check("store", "warning", "store.cluster is experimental: it has not been run on a real cluster")


@dataclass
class _StoreState:
    """What `doctor` reports about a store that responds."""

    version: str
    location: str = "embedded"
    runs: int = 0
    pending_migrations: int = 0


def _inspect_store(home: Home, config: Config) -> _StoreState:
    with connect(home, config, unmigrated=True) as connection:
        database = connection.database
        # Any other database is reached through a running `serve`, which has migrated it.
        applied = _check_migrations(database) if isinstance(database, ClickHouse) else set(load_migrations())
        [(version,)] = database.query("SELECT version()")
        state = _StoreState(version.decode())
        if applied:
            [(state.runs,)] = database.query("SELECT count() FROM runs FINAL")
            state.pending_migrations = len(load_migrations().keys() - applied)
        if isinstance(database, ClickHouse):
            if applied:
                check_writable(database)
            if config.store.url:
                state.location = database.name
    return state


def _check_migrations(database: ClickHouse) -> set[int]:
    """Return the numbers of the applied migrations. Raises if the others could not be applied."""
    check_version(database)
    applied = get_applied_migrations(database)
    if not database.is_shared or applied == load_migrations().keys():
        return applied
    [(name,)] = database.query("SELECT currentDatabase()")
    check_privileges(database, name.decode(), creates_it=False)
    if not applied:  # no instance can be using an empty database, and only trying shows whether migration works
        migrate(database)
    return get_applied_migrations(database)


def _check_database_can_be_created(config: Config) -> None:
    name = unquote(urlsplit(config.store.url or "").path.strip("/"))
    with contextlib.closing(open_server_without_database(config)) as server:
        check_version(server)
        check_privileges(server, name, creates_it=True)


def check_upstreams(config: Config) -> Iterator[Check]:
    """Check that each upstream's host responds."""
    # The built-in Bedrock has no host until a call gives it a region.
    upstreams = {name: upstream for name, upstream in config.upstreams.items() if upstream.url != BEDROCK_IN_ANY_REGION}
    origins = [_origin(upstream.url) for upstream in upstreams.values()]
    failures = asyncio.run(_probe_all(origins))
    for (name, upstream), origin, failure in zip(upstreams.items(), origins, failures, strict=True):
        is_unchanged_built_in = upstream.url == BUILT_IN_UPSTREAMS.get(name) and not upstream.api_key_env
        if not failure:
            yield Check("upstreams", "ok", f"{name} at {origin} responds")
        elif is_unchanged_built_in:  # the user may have no need for it
            yield Check("upstreams", "warning", f"{name} at {origin}: {failure}")
        else:
            yield Check("upstreams", "problem", f"{name} at {origin}: {failure}")


def check_collector(environment: Mapping[str, str], offline: bool) -> Iterator[Check]:
    """Check the OpenTelemetry collector, if the environment names one."""
    endpoint = find_endpoint(environment)
    if not endpoint:
        return
    if problem := _find_collector_problem(endpoint, environment, offline):
        yield Check("telemetry", "problem", problem)
        return
    content = "with" if wants_content(environment) else "without"
    yield Check("telemetry", "ok", f"spans go to {_origin(endpoint)}, {content} prompts and responses")


def _find_collector_problem(endpoint: str, environment: Mapping[str, str], offline: bool) -> str | None:
    if problem := find_protocol_problem(environment):
        return problem
    if not is_http_url(endpoint):
        return "the OTLP endpoint is not a URL. Write it like http://collector:4318."
    if offline:
        return None
    [failure] = asyncio.run(_probe_all([_origin(endpoint)]))
    if failure:
        return f"the collector at {_origin(endpoint)}: {failure}"
    return None


def _origin(url: str) -> str:
    """Return only the scheme, host and port of a URL, because the rest may hold a key."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"


async def _probe_all(origins: list[str]) -> list[str | None]:
    return await asyncio.gather(*map(_probe, origins))


async def _probe(origin: str) -> str | None:
    """Return why an origin cannot be reached, or None if it responds with any status.

    The client follows the same rules for HTTP proxies and certificates as a relayed call.
    """
    try:
        async with open_http_client(origin) as client, asyncio.timeout(_TIMEOUT_SECONDS), client.stream("GET", origin):
            return None
    except TimeoutError:
        return f"no response within {_TIMEOUT_SECONDS} s"
    except (httpx2.HTTPError, httpx2.InvalidURL, OSError, ValueError) as error:
        return describe_http_error(error)


@dataclass(frozen=True)
class VariableChecker:
    """Finds the variables of this shell and its .env file that would make an agent's calls bypass the proxy."""

    environment: Mapping[str, str]
    dotenv: Dotenv
    proxy_port: int

    def check(self) -> Iterator[Check]:
        checks: list[Check] = []
        for upstream in SDKS:
            checks.extend(self._check_base_url(upstream))
            checks.extend(self._check_overrides(upstream))
        checks.extend(self._check_other_clouds())
        checks.extend(self._check_http_proxy())
        yield from checks or [Check("variables", "ok", "no variable makes an SDK bypass the proxy")]

    def _check_base_url(self, upstream: str) -> Iterator[Check]:
        sdk = SDKS[upstream]
        variable = sdk.urls[0]
        url = url_in(self.environment, variable)
        advice = f"Set it to http://127.0.0.1:{self.proxy_port}/{upstream}, or use `playhead run`."
        if self._is_proxy_url(url):
            if urlsplit(url.strip()).path.strip("/") in ("", "v1"):
                yield _warn(f"{variable} points to the proxy, but names no upstream. End it with /{upstream}.")
            else:
                yield Check("variables", "ok", f"{variable} points to the proxy")
        elif url:
            yield _warn(f"{variable} points to {_describe_url(url)}, not to the proxy. {advice}")
        elif any(self.environment.get(key) or self.dotenv.values.get(key) for key in sdk.keys):
            yield _warn(f"{variable} is not set, so its SDK calls the provider directly. {advice}")

    def _check_overrides(self, upstream: str) -> Iterator[Check]:
        """Check what can take precedence over an SDK's base URL: LangChain's variables, and the .env file."""
        sdk_variable, *langchain_variables = SDKS[upstream].urls
        for variable in langchain_variables:
            url = self.environment.get(variable, "")
            if self._bypasses_proxy(url):
                yield _warn(
                    f"{variable} points to {_describe_url(url)}, and LangChain prefers it to {sdk_variable}. Unset it."
                )

        for variable in SDKS[upstream].urls:
            url = url_in(self.dotenv.values, variable)
            if not self._bypasses_proxy(url):
                continue
            condition = "once your agent loads that file"
            if variable == sdk_variable and self._is_proxy_url(self.environment.get(variable, "")):
                condition = "if your agent loads that file with override=True"
            yield _warn(f"{variable} in {self.dotenv.path} points to {_describe_url(url)}. It applies {condition}.")

    def _check_other_clouds(self) -> Iterator[Check]:
        for switch, (client, ignored_variable) in _CLOUD_SWITCHES.items():
            if self.environment.get(switch, "").strip().lower() not in ("", "0", "false"):
                yield _warn(f"{switch} is set, so {client} ignores {ignored_variable}.")

        url = self.environment.get("AZURE_OPENAI_ENDPOINT", "")
        if self._bypasses_proxy(url):
            yield _warn(
                f"AZURE_OPENAI_ENDPOINT points to {_describe_url(url)}. Use `playhead run --via AZURE_OPENAI_ENDPOINT`."
            )

    def _check_http_proxy(self) -> Iterator[Check]:
        no_proxy = self.environment.get("no_proxy") or self.environment.get("NO_PROXY", "")
        direct_hosts = no_proxy.replace(" ", "").split(",")
        if "*" in direct_hosts or "127.0.0.1" in direct_hosts:
            return
        for name, value in self.environment.items():
            if value and name.lower() in ("http_proxy", "all_proxy"):
                yield _warn(f"{name} is set, so SDKs send calls for 127.0.0.1 there. Add 127.0.0.1 to NO_PROXY.")
                return

    def _bypasses_proxy(self, url: str) -> bool:
        return bool(url) and not self._is_proxy_url(url)

    def _is_proxy_url(self, url: str) -> bool:
        """Return whether a URL points to the proxy on this machine, or to the one that PLAYHEAD_URL names."""
        url = url.strip()
        if not is_http_url(url):
            return False
        parts = urlsplit(url)
        if is_loopback(parts.netloc) and parts.port == self.proxy_port:
            return True
        named_proxy = self.environment.get("PLAYHEAD_URL", "").strip()
        return is_http_url(named_proxy) and _origin(url) == _origin(named_proxy)


def _describe_url(url: str) -> str:
    url = url.strip()
    return _origin(url) if is_http_url(url) else "something that is not a URL"


def _warn(message: str) -> Check:
    return Check("variables", "warning", message)
