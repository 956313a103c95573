"""The variables of this shell that would lead an agent's calls around the proxy.

The ports, the upstreams and the collector. No key is sent, and no call is made that could cost anything.

The home, the journal and the store.

One line of the doctor's report.
"""

import asyncio
import contextlib
import http.client
import os
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping
from datetime import UTC, datetime, timedelta
from typing import Literal
from urllib.parse import unquote, urlsplit

from msgspec import Struct

from playhead.analysis.formatting import counted
from playhead.cli.options import ListenFlags
from playhead.config.home import Home
from playhead.journal.folder import JournalFolder
from playhead.journal.reader import Backlog, oldest_unstored
from playhead.proxy.access import is_loopback
from playhead.proxy.admission import HEALTH
from playhead.proxy.local_server import LocalServer
from playhead.proxy.server import listen
from playhead.proxy.transports.base import UnreachableError, UpstreamRequest
from playhead.proxy.transports.upstream import UpstreamTransport
from playhead.recorder.telemetry.exporter import endpoint_in, protocol_problem, wants_content
from playhead.render.terminal import local_time
from playhead.schemas.errors import PlayheadError
from playhead.schemas.exchange import Request, now
from playhead.schemas.settings import BUILT_IN_UPSTREAMS, Config, is_http_url
from playhead.session.dotenv import Dotenv
from playhead.session.environment import SDKS
from playhead.store.connection import connect, server_without_its_database
from playhead.store.database import ClickHouse, StoreError, moment
from playhead.store.migrate import applied_to, check_rights, check_version, migrate, scripts, try_a_write
from playhead.store.owner import RemoteDatabase, dashboard_of


class Check(Struct, frozen=True):
    topic: str
    state: Literal["ok", "warning", "problem"]
    message: str


_LITTLE_ROOM = 2**30


def _size(size: float) -> str:
    return f"{size / 2**30:,.1f} GB" if size >= 2**30 else f"{size / 2**20:,.1f} MB"


def check_home(home: Home, config: Config) -> Iterator[Check]:
    home.create()
    if not os.access(home.journal, os.W_OK):
        raise PlayheadError(f"{home.journal} is not writable. Change its owner, or set another PLAYHEAD_HOME.")
    if (free := shutil.disk_usage(home.path).free) < _LITTLE_ROOM:
        yield Check("home", "warning", f"{home.path} has only {_size(free)} free. On a full disk, calls are dropped.")
    else:
        yield Check("home", "ok", f"{home.path}, with {_size(free)} free")
    has_a_secret = home.config.is_file() and (config.store.password or "@" in (config.store.url or ""))
    has_a_secret = has_a_secret and b"[store" in home.config.read_bytes()
    if sys.platform != "win32" and home.path.stat().st_mode & 0o011:
        for path in (home.journal, home.store, *[home.config] * bool(has_a_secret)):
            if path.exists() and path.stat().st_mode & 0o044:
                yield Check("home", "warning", f"other users can read {path}. Run `chmod go-rwx` on it.")


def check_journal(home: Home, config: Config, is_served: bool) -> Iterator[Check]:
    folder = JournalFolder(home.journal)
    size, cap, drops = folder.size(), config.journal.max_bytes, folder.drops()
    said = f"{_size(size)} of {_size(cap)}, with {Backlog(folder).pending():,} entries to store"
    if size >= cap // 2:
        yield Check("journal", "problem" if size >= cap else "warning", f"{said}. At its cap, calls are dropped.")
    else:
        yield Check("journal", "ok", said)
    if is_served and (oldest := oldest_unstored(folder)) and _has_had_time(home, moment(oldest)):
        said = f"`serve` has stored nothing since {local_time(moment(oldest))}. Its pages and its log say why."
        yield Check("journal", "problem", said)
    if drops.last:
        said = (
            f"{counted(drops.count, 'call')} could not be recorded, the last at {local_time(drops.last)}: {drops.why}"
        )
        yield Check("journal", "warning" if now() - drops.last < timedelta(days=7) else "ok", said)
    if damaged := folder.set_aside():
        yield Check("journal", "warning", f"{damaged:,} damaged entries were set aside in {folder.damaged}")


def _has_had_time(home: Home, written: datetime) -> bool:
    """A `serve` that has just started finds the entries of earlier commands, which may be of any age."""
    try:
        started = datetime.fromtimestamp(home.proxy_file.stat().st_mtime, UTC)
    except OSError:  # it has stopped meanwhile
        return False
    return now() - max(written, started) > timedelta(minutes=1)


def _checked_migrations(database: ClickHouse) -> set[int]:
    """Returns the migrations that are applied. Raises if the rest could not be."""
    check_version(database)
    applied = applied_to(database)
    if not database.is_shared or applied == scripts().keys():
        return applied
    check_rights(database, database.query("SELECT currentDatabase()")[0][0].decode(), creates_it=False)
    if not applied:  # no instance can be using it, and only the attempt shows whether it works
        migrate(database)
    return applied_to(database)


def check_store(home: Home, config: Config) -> Iterator[Check]:
    """It migrates no store that is in use, so that a newer Playhead can look before the instances are upgraded."""
    settings = config.store
    try:
        with connect(home, config, as_it_is=True) as connection:
            database = connection.database
            applied = _checked_migrations(database) if isinstance(database, ClickHouse) else set(scripts())
            [(version,)] = database.query("SELECT version()")
            [(runs,)] = database.query("SELECT count() FROM runs FINAL") if applied else [(0,)]
            if applied and isinstance(database, ClickHouse):
                try_a_write(database)
    except StoreError as error:
        if "UNKNOWN_DATABASE" not in str(error):
            raise
        with contextlib.closing(server_without_its_database(config)) as server:
            check_version(server)
            check_rights(server, unquote(urlsplit(settings.url or "").path.strip("/")), creates_it=True)
        yield Check("store", "warning", "the server answers, and has no such database. `serve` will make it.")
        return
    place = database.name if isinstance(database, ClickHouse) and settings.url else "embedded"
    if (owner := RemoteDatabase.find(home)) and not owner.is_storing():
        yield Check("store", "problem", "`serve` cannot write to the store. Its pages and its log say why.")
        return
    kept = f"keep_days is {settings.keep_days}" if settings.keep_days else "nothing expires"
    yield Check("store", "ok", f"{place}: ClickHouse {version.decode()}, {counted(runs, 'run')}; {kept}")
    if applied and (missing := scripts().keys() - applied):
        yield Check("store", "warning", f"the next command or `serve` applies {counted(len(missing), 'migration')}")
    if settings.cluster:
        yield Check("store", "warning", "store.cluster is experimental: it has not been run on a real cluster")


_SECONDS = 5


def serving_port(home: Home, host: str) -> int | None:
    """That of this home's `serve`, if it answers."""
    if neighbour := LocalServer.find(home):
        connection = http.client.HTTPConnection(urlsplit(dashboard_of(home)).hostname or host, neighbour.port, _SECONDS)
        with contextlib.suppress(OSError, http.client.HTTPException), contextlib.closing(connection):
            connection.request("GET", HEALTH)
            return neighbour.port if connection.getresponse().status == 200 else None
    return None


def check_ports(flags: ListenFlags) -> Iterator[Check]:
    try:
        flags.access()
    except PlayheadError as error:
        yield Check("ports", "problem", " ".join(str(error).split()))
        return
    with contextlib.ExitStack() as taken:
        for flag, number in (("--port", flags.port), ("--dashboard-port", flags.dashboard_port)):
            try:
                taken.enter_context(listen(flags.host, number, flag))
                yield Check("ports", "ok", f"{number} is free")
            except PlayheadError as error:
                yield Check("ports", "problem", str(error))


def check_upstreams(config: Config, environment: Mapping[str, str]) -> Iterator[Check]:
    origins = {name: origin_of(upstream.url) for name, upstream in config.upstreams.items()}
    for (name, upstream), why in zip(config.upstreams.items(), _reach(list(origins.values())), strict=True):
        if why:  # few use all of the built-in ones
            is_chosen = upstream.url != BUILT_IN_UPSTREAMS.get(name) or upstream.api_key_env
            yield Check("upstreams", "problem" if is_chosen else "warning", f"{name} at {origins[name]}: {why}")
        else:
            yield Check("upstreams", "ok", f"{name} at {origins[name]} answers")


def check_collector(environment: Mapping[str, str], is_offline: bool) -> Iterator[Check]:
    if not (endpoint := endpoint_in(environment)):
        return
    if problem := protocol_problem(environment):
        yield Check("telemetry", "problem", problem)
    elif not is_http_url(endpoint):
        yield Check("telemetry", "problem", "the OTLP endpoint is not a URL. Write it like http://collector:4318.")
    elif not is_offline and (why := _reach([origin_of(endpoint)])[0]):
        yield Check("telemetry", "problem", f"the collector at {origin_of(endpoint)}: {why}")
    else:
        content = "with" if wants_content(environment) else "without"
        yield Check("telemetry", "ok", f"spans go to {origin_of(endpoint)}, {content} prompts and answers")


def origin_of(url: str) -> str:
    """The rest may hold a key."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"


def _reach(origins: list[str]) -> list[str | None]:
    """For each, why it cannot be reached the way that the proxy would. Any status will do."""

    async def one(live: UpstreamTransport, origin: str) -> str | None:
        try:
            (await asyncio.wait_for(live.answer(UpstreamRequest("", origin, Request("GET", "/"))), _SECONDS)).close()
        except TimeoutError:
            return f"no answer within {_SECONDS} s"
        except UnreachableError as error:
            return str(error)
        return None

    async def each() -> list[str | None]:
        live = UpstreamTransport()
        try:
            return await asyncio.gather(*(one(live, origin) for origin in origins))
        finally:
            await live.close()

    return asyncio.run(each())


_DETOURS = {
    "CLAUDE_CODE_USE_BEDROCK": "Claude Code then ignores ANTHROPIC_BASE_URL",
    "CLAUDE_CODE_USE_VERTEX": "Claude Code then ignores ANTHROPIC_BASE_URL",
    "CLAUDE_CODE_USE_FOUNDRY": "Claude Code then ignores ANTHROPIC_BASE_URL",
    "GOOGLE_GENAI_USE_VERTEXAI": "google-genai then ignores GOOGLE_GEMINI_BASE_URL",
    "GOOGLE_GENAI_USE_ENTERPRISE": "google-genai then ignores GOOGLE_GEMINI_BASE_URL",
}


def check_variables(environment: Mapping[str, str], dotenv: Dotenv, port: int) -> Iterator[Check]:
    """`port` is the proxy's on this machine. PLAYHEAD_URL may name one elsewhere."""

    def is_ours(url: str) -> bool:
        if not is_http_url(url := url.strip()):
            return False
        parts, named = urlsplit(url), environment.get("PLAYHEAD_URL", "").strip()
        return (is_loopback(parts.netloc) and parts.port == port) or (
            is_http_url(named) and origin_of(url) == origin_of(named)
        )

    found = [
        *(check for name in SDKS for check in _of_sdk(name, environment, dotenv, is_ours, port)),
        *_of_others(environment, is_ours),
    ]
    yield from found or [Check("variables", "ok", "none leads around the proxy")]


def _of_sdk(
    name: str, environment: Mapping[str, str], dotenv: Dotenv, is_ours: Callable[[str], bool], port: int
) -> Iterator[Check]:
    (own, *langchains), keys = SDKS[name]
    way = f"Set it to http://127.0.0.1:{port}/{name}, or use `playhead run`."
    is_pointed = is_ours(url := environment.get(own, ""))
    if is_pointed and urlsplit(url.strip()).path.strip("/") in ("", "v1"):
        yield _warning(f"{own} leads to the proxy, but names no upstream. End it with /{name}.")
    elif is_pointed:
        yield Check("variables", "ok", f"{own} leads to the proxy")
    elif url:
        yield _warning(f"{own} leads to {_place(url)}, and not to the proxy. {way}")
    elif any(environment.get(key) or dotenv.values.get(key) for key in keys):
        yield _warning(f"{own} is not set, so its SDK goes straight to the provider. {way}")
    for variable in langchains:
        if (url := environment.get(variable, "")) and not is_ours(url):
            yield _warning(f"{variable} leads to {_place(url)}, and beats {own} in LangChain. Unset it.")
    for variable in (own, *langchains):
        if (url := dotenv.values.get(variable, "")) and not is_ours(url):
            when = "if that is loaded with override=True" if is_pointed and variable == own else "once that is loaded"
            yield _warning(f"{variable} in {dotenv.path} leads to {_place(url)}, {when}.")


def _of_others(environment: Mapping[str, str], is_ours: Callable[[str], bool]) -> Iterator[Check]:
    for variable, effect in _DETOURS.items():
        if environment.get(variable, "").strip().lower() not in ("", "0", "false"):
            yield _warning(f"{variable} is set, and {effect}.")
    if (url := environment.get("AZURE_OPENAI_ENDPOINT")) and not is_ours(url):
        yield _warning(f"AZURE_OPENAI_ENDPOINT leads to {_place(url)}. Use `playhead run --via AZURE_OPENAI_ENDPOINT`.")
    direct = (environment.get("no_proxy") or environment.get("NO_PROXY") or "").replace(" ", "").split(",")
    proxies = [name for name, value in environment.items() if value and name.lower() in ("http_proxy", "all_proxy")]
    if proxies and not {"*", "127.0.0.1"}.intersection(direct):
        yield _warning(f"{proxies[0]} is set, so an SDK asks that proxy for 127.0.0.1. Add 127.0.0.1 to NO_PROXY.")


def _place(url: str) -> str:
    return origin_of(url.strip()) if is_http_url(url.strip()) else "what is no URL"


def _warning(message: str) -> Check:
    return Check("variables", "warning", message)
