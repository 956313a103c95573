"""Makes sure that a key from a dotenv file is sent to the base URL that the file pairs it with.

A dotenv loader leaves a variable alone if it is set already, and Playhead sets the base URLs. So a command would take
its key from the file, but not its URL. The key and the prompts would then go to the default provider. To prevent this,
Playhead reads the files too. A base URL in `.env` becomes the upstream's URL. For the other files, which only some
loaders read, the call's key shows which file was loaded. If the files leave the URL in doubt, the call is refused.
"""

import contextlib
import io
import itertools
import logging
import os
import re
import stat
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from dotenv.main import DotEnv
from msgspec.structs import replace

from playhead.config.home import Home
from playhead.journal import credentials
from playhead.journal.environment import secrets_in_environment
from playhead.journal.scrub import Scrubber
from playhead.proxy.access import is_loopback
from playhead.proxy.admission import LocalServer
from playhead.proxy.asgi import json_headers
from playhead.proxy.transports.base import BufferedResponse, PreparedCall, ResponseStream, Transport, WrappingTransport
from playhead.schemas.exchange import Request
from playhead.schemas.settings import BUILT_IN_UPSTREAMS
from playhead.schemas.urls import is_http_url
from playhead.session.coding_agents import find_configured_urls
from playhead.session.environment import SDKS, Redirection, find_dotenv_urls, url_in
from playhead.wire.providers.registry import detect_api, get_provider

log = logging.getLogger(__name__)

_MAX_FILE_LENGTH = 2**20
_SETTINGS_FOLDERS = ("config", "env")
_DOTENV_NAME = re.compile(r"\.env(?:[._-].+)?|.+\.env|\.flaskenv|\.dev\.vars")
_UNUSED_FILE_NAME = re.compile(r"example|sample|template|\.dist$|\.(?:bak|old|orig|swp)$|~$")


@dataclass(frozen=True)
class Dotenv:
    """The dotenv files that a command may load."""

    path: Path | None = None
    """The file named `.env`, which every loader reads."""
    values: Mapping[str, str] = field(default_factory=dict)
    others: Mapping[Path, Mapping[str, str]] = field(default_factory=dict)
    """The values of files such as `.env.local`, which only some loaders read."""

    @property
    def all_values(self) -> list[Mapping[str, str]]:
        return [self.values, *self.others.values()]


class CommandEnvironment:
    """The variables that a command will have: those that are `exported`, and those in its dotenv files.

    `via` lists the variables of additional services to record. `overridden` lists the upstreams whose URL was set by a
    flag.
    """

    def __init__(
        self,
        command: Sequence[str],
        folder: Path,
        exported: Mapping[str, str],
        via: Collection[str],
        overridden: Collection[str],
    ) -> None:
        # A coding agent prefers its own settings to a variable.
        exported = {**exported, **find_configured_urls(command, folder, exported)}
        self.exported = exported
        self.dotenv = find_dotenv(command, folder)
        self.loaded: Mapping[str, str] = {**self.dotenv.values, **exported}
        """The variables once the command has loaded `.env`."""
        self.dotenv_urls = find_dotenv_urls(self.dotenv.values, exported, via, overridden)
        """The base URLs that only `.env` has, by variable."""
        self.with_dotenv_urls: Mapping[str, str] = {**exported, **self.dotenv_urls}
        self.secrets: list[str] = []
        for variables in (exported, *self.dotenv.all_values):
            self.secrets += secrets_in_environment(variables)
        self._via = via
        self._overridden = overridden

    def open_upstream(self, home: Home, redirection: Redirection) -> Transport:
        """Return the transport that sends this command's calls over the network."""
        # It is imported late, since an offline replay must load no HTTP client.
        from playhead.proxy.transports.upstream import UpstreamTransport

        guessed_variables = self.dotenv_urls.keys() - set(self._via)
        from_dotenv = {redirection.upstream_names[variable] for variable in guessed_variables}
        upstream = UpstreamTransport(LocalServer.find(home), self.loaded)
        return DotenvTransport(upstream, self.dotenv, self.exported, from_dotenv, self._overridden)


def find_dotenv(command: Sequence[str], folder: Path) -> Dotenv:
    """Read the dotenv files of a command that is to run in `folder`.

    `.env` is the nearest file of that name above the command's Python script, which is where python-dotenv looks, or
    else the nearest above `folder`. The other dotenv files are any that the command names, and any near `.env`, the
    script or `folder`.
    """
    script = next(_find_scripts(command, folder), None)
    script_folder = script.parent if script else folder
    starts = [script_folder.resolve(), folder.resolve()]
    main_path = _find_main_file(starts)

    candidates = list(_files_named_by(command, folder))
    for nearby_folder in _folders_to_search(starts, main_path):
        candidates += _dotenv_files_in(nearby_folder)
    others = {path: _read(path) for path in dict.fromkeys(candidates) if path != main_path and _is_readable(path)}

    if main_path is None:
        return Dotenv(others=others)
    return Dotenv(main_path, _read(main_path), others)


def _find_scripts(command: Sequence[str], folder: Path) -> Iterator[Path]:
    """Yield the Python files that a command names, as `app/main.py` or as a module: `app.main:server` or `app`."""
    for argument in command:
        names = [argument]
        if not argument.endswith(".py"):
            module = argument.partition(":")[0].replace(".", "/")
            names = [f"{module}.py", f"{module}/__main__.py"]
        for name in names:
            with contextlib.suppress(OSError):
                if (folder / name).is_file():
                    yield folder / name


def _find_main_file(starts: Sequence[Path]) -> Path | None:
    for start in starts:
        for folder in (start, *start.parents):
            if _is_readable(folder / ".env"):
                return folder / ".env"
    return None


def _files_named_by(command: Sequence[str], folder: Path) -> Iterator[Path]:
    """Yield the files in a command such as `node --env-file=config/keys` or `dotenv -f config/.env.staging run`."""
    for previous_argument, argument in itertools.pairwise(["", *command]):
        if argument.startswith("--"):
            flag, _, name = argument.partition("=")
        else:
            flag, name = previous_argument, argument
        if flag.startswith("--env-file") or _DOTENV_NAME.fullmatch(name.rpartition("/")[2]):
            yield folder.resolve() / name


def _folders_to_search(starts: Sequence[Path], main_path: Path | None) -> list[Path]:
    nearby = list(starts)
    if main_path:
        nearby.append(main_path.parent)
    folders = nearby + [folder / name for folder, name in itertools.product(nearby, _SETTINGS_FOLDERS)]
    for start in starts:
        folders += _project_folders_above(start)
    return list(dict.fromkeys(folders))


def _project_folders_above(folder: Path) -> Iterator[Path]:
    """Yield the parent folders up to the repository's root.

    It stops at a folder that other users own or can write to, such as /tmp. Anyone could name a base URL there.
    """
    with contextlib.suppress(OSError):
        owner = folder.stat().st_uid
        for child, parent in itertools.pairwise([folder, *folder.parents]):
            status = parent.stat()
            if (child / ".git").exists() or status.st_uid != owner or status.st_mode & stat.S_IWOTH:
                return
            yield parent


def _dotenv_files_in(folder: Path) -> list[Path]:
    try:
        paths = sorted(folder.iterdir())
    except OSError:
        return []
    return [path for path in paths if _DOTENV_NAME.fullmatch(path.name) and not _UNUSED_FILE_NAME.search(path.name)]


def _is_readable(path: Path) -> bool:
    return os.path.isfile(path) and os.access(path, os.R_OK)  # noqa: PTH113 - Path.is_file can raise


def _read(path: Path) -> dict[str, str]:
    logging.getLogger("dotenv").setLevel(logging.ERROR)  # The command itself reports any invalid line.
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        text = io.StringIO(file.read(_MAX_FILE_LENGTH))
    values = DotEnv(None, stream=text, override=False).dict()  # As in load_dotenv(), an exported X wins in ${X}.
    return {name: value for name, value in values.items() if value}


class _UnknownDestinationError(Exception):
    """The dotenv files leave in doubt where a call's key belongs."""


class DotenvTransport(WrappingTransport):
    """Sends each call to the base URL that the dotenv files pair with its key.

    `from_dotenv` are the upstreams whose URL was taken from `.env`, and `overridden` are the upstreams whose URL was
    set by a flag.
    """

    def __init__(
        self,
        inner: Transport,
        dotenv: Dotenv,
        environment: Mapping[str, str],
        from_dotenv: Collection[str],
        overridden: Collection[str],
    ) -> None:
        super().__init__(inner)
        self._dotenv = dotenv
        self._exported_values = set(environment.values())
        self._from_dotenv = set(from_dotenv) - set(overridden)
        with_exported_url = {name for name, sdk in SDKS.items() if any(map(environment.get, sdk.urls))}
        self._without_chosen_url = SDKS.keys() - with_exported_url - set(overridden)
        self._logged_urls: set[str] = set()

    async def prepare(self, call: PreparedCall) -> PreparedCall:
        """Put the URL that the call will go to on its record."""
        exchange = call.exchange
        with contextlib.suppress(_UnknownDestinationError):
            url = self._choose_url(exchange.upstream, exchange.url, exchange.request)
            call = replace(call, exchange=replace(exchange, url=url))
        return await self.inner.prepare(call)

    async def send(self, call: PreparedCall) -> ResponseStream:
        outgoing = call.outgoing
        try:
            url = self._choose_url(outgoing.upstream, outgoing.url, outgoing.request)
        except _UnknownDestinationError as error:
            flag = f"--upstream {outgoing.upstream}=URL"
            advice = f"Say where the call goes: export the base URL, or give it under [upstreams] or with {flag}."
            message = f"nothing was sent: {error}. {advice}"
            body = get_provider(detect_api(outgoing.request)).error_body(400, "unknown_destination", message)
            return BufferedResponse(400, json_headers(body), body)
        return await self.inner.send(replace(call, outgoing=replace(outgoing, url=url)))

    def _choose_url(self, upstream: str, default_url: str, request: Request) -> str:
        """Return the URL for a call. Raises `_UnknownDestinationError`."""
        may_be_in_other_file = bool(self._dotenv.others) and upstream in self._without_chosen_url
        if upstream not in self._from_dotenv and not may_be_in_other_file:
            return default_url

        keys = {*credentials.secrets_in_headers(request.headers), *credentials.secrets_in_url(request.path)}
        paired_urls: dict[str, Path] = {}
        if may_be_in_other_file:
            paired_urls = self._find_paired_urls(upstream, default_url, keys)
            if paired_urls.keys() <= {default_url}:
                self._check_for_url_beside_key(upstream, default_url, keys)
        if paired_urls:
            return self._choose_paired_url(paired_urls, default_url, keys)

        # With a key from elsewhere, the command may never have loaded `.env`. Guessing could leak that key.
        is_key_from_elsewhere = bool(keys) and not _has_any(self._dotenv.values, keys)
        if upstream in self._from_dotenv and is_key_from_elsewhere and not is_loopback(urlsplit(default_url).netloc):
            raise _UnknownDestinationError(
                f"{self._dotenv.path} has a base URL for this call, but its key is not from there"
            )
        return default_url

    def _choose_paired_url(self, paired_urls: dict[str, Path], default_url: str, keys: set[str]) -> str:
        url, path = next(iter(paired_urls.items()))
        if paired_urls.keys() == {default_url}:
            return default_url
        is_key_also_elsewhere = _has_any(self._dotenv.values, keys) or not keys.isdisjoint(self._exported_values)
        if len(paired_urls) > 1 or is_key_also_elsewhere:
            raise _UnknownDestinationError(
                f"{path} has a base URL for this call, but the command may not load that file"
            )
        if url not in self._logged_urls:
            self._logged_urls.add(url)
            log.warning("calls with the key from %s go to its base URL, %s", path, Scrubber().scrub_url(url))
        return url

    def _find_paired_urls(self, upstream: str, default_url: str, keys: set[str]) -> dict[str, Path]:
        """Return the URLs that files other than `.env` give to these keys, each with its file."""
        paired = {}
        for path, values in self._dotenv.others.items():
            url = self._url_in(values, upstream, default_url)
            if not _has_any(values, keys):
                # Loaders always read `.env.local`. If it has no key, its URL is for whichever key the command has.
                if path.name != ".env.local" or _has_sdk_key(values, upstream):
                    continue
            elif not url and path.suffix == ".local":
                # Loaders apply `NAME.local` on top of the file `NAME`.
                base_file = self._dotenv.others.get(path.with_suffix(""), {})
                url = self._url_in(base_file, upstream, default_url) or default_url
            if url:
                paired[url] = path
        return paired

    def _check_for_url_beside_key(self, upstream: str, default_url: str, keys: set[str]) -> None:
        """Refuse a key if another file in the same folder has a base URL and no key.

        The command may load both files.
        """
        files = dict(self._dotenv.others)
        if self._dotenv.path:
            files[self._dotenv.path] = self._dotenv.values

        folders_with_key = set()
        for path, values in files.items():
            if not _has_any(values, keys):
                continue
            if self._url_in(values, upstream, default_url):
                return  # The key's own file says where it goes.
            folders_with_key.add(path.parent)

        for path, values in self._dotenv.others.items():
            has_other_url = self._url_in(values, upstream, default_url) not in (None, default_url)
            if has_other_url and path.parent in folders_with_key and not _has_sdk_key(values, upstream):
                raise _UnknownDestinationError(f"{path} has a base URL that may be meant for this call's key")

    def _url_in(self, values: Mapping[str, str], upstream: str, default_url: str) -> str | None:
        """Return the base URL that a file gives an upstream. Return `default_url` if the file's URL changes nothing."""
        urls = (url_in(values, variable) for variable in SDKS[upstream].urls)
        url = next(filter(is_http_url, urls), None)
        if url is None:
            return None
        is_built_in = url.rstrip("/") == BUILT_IN_UPSTREAMS[upstream] and upstream not in self._from_dotenv
        if is_built_in or url.rstrip("/") == default_url.rstrip("/"):
            return default_url
        return url


def _has_any(file_values: Mapping[str, str], keys: set[str]) -> bool:
    return not keys.isdisjoint(file_values.values())


def _has_sdk_key(file_values: Mapping[str, str], upstream: str) -> bool:
    return not file_values.keys().isdisjoint(SDKS[upstream].keys)
