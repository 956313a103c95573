"""Sends a call to the base URL that a dotenv file pairs with the call's key.

Loaders leave a variable alone if it is set, and a private proxy sets the base URLs. So the command takes its key from
the file, and not its URL. Left at that, the key and the prompts would go to the default provider.

Finds and reads the dotenv files that a command may load.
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

from playhead.journal import credentials
from playhead.journal.scrub import Scrubber
from playhead.proxy.access import is_loopback
from playhead.proxy.asgi import json_headers
from playhead.proxy.transports.base import BufferedResponse, PreparedCall, ResponseStream, Transport, UpstreamRequest
from playhead.schemas.exchange import Exchange, Request
from playhead.schemas.settings import BUILT_IN_UPSTREAMS, is_http_url
from playhead.session.environment import SDKS
from playhead.wire.errors import error_body
from playhead.wire.providers.registry import api_of

_LARGEST_FILE = 2**20
_SETTINGS_FOLDERS = ("config", "env")
_FILE_NAME = re.compile(r"\.env(?:[._-].+)?|.+\.env|\.flaskenv|\.dev\.vars")
_EXAMPLE = re.compile(r"example|sample|template|\.dist$|\.(?:bak|old|orig|swp)$|~$")


@dataclass(frozen=True)
class Dotenv:
    """The file `.env`, which every loader reads."""

    path: Path | None = None
    values: Mapping[str, str] = field(default_factory=dict)
    others: Mapping[Path, Mapping[str, str]] = field(default_factory=dict)  # such as .env.local, which only some read

    @property
    def all_values(self) -> list[Mapping[str, str]]:
        return [self.values, *self.others.values()]


def find_dotenv(command: Sequence[str], folder: Path) -> Dotenv:
    """The nearest `.env` above the command's script, where python-dotenv looks, or else above the current folder.

    The other files are those that the command names, and those beside `.env`, the script, the current folder or above.
    """
    starts = [next(_scripts(command, folder), folder / "script").parent.resolve(), folder.resolve()]
    above = (place / ".env" for start in starts for place in (start, *start.parents))
    main = next(filter(_is_readable, above), None)
    near = [*starts, main.parent] if main else starts
    folders = [*near, *(place / name for place in near for name in _SETTINGS_FOLDERS)]
    folders += [place for start in starts for place in _own_folders_above(start)]
    candidates = [*_named_by(command, folder), *(path for one in dict.fromkeys(folders) for path in _files_in(one))]
    others = {path: _read(path) for path in dict.fromkeys(candidates) if path != main and _is_readable(path)}
    return Dotenv(main, _read(main) if main else {}, others)


def _own_folders_above(folder: Path) -> Iterator[Path]:
    """As far as the root of its repository. In a shared folder such as /tmp, anyone could name a base URL."""
    with contextlib.suppress(OSError):
        owner = folder.stat().st_uid
        for below, place in itertools.pairwise([folder, *folder.parents]):
            status = place.stat()
            if (below / ".git").exists() or status.st_uid != owner or status.st_mode & stat.S_IWOTH:
                return
            yield place


def _is_readable(path: Path) -> bool:
    return os.path.isfile(path) and os.access(path, os.R_OK)  # noqa: PTH113 - this one never raises


def _files_in(folder: Path) -> list[Path]:
    with contextlib.suppress(OSError):
        names = sorted(os.listdir(folder))  # noqa: PTH208
        return [folder / name for name in names if _FILE_NAME.fullmatch(name) and not _EXAMPLE.search(name)]
    return []


def _named_by(command: Sequence[str], folder: Path) -> Iterator[Path]:
    """As in `node --env-file=config/keys`, or `dotenv -f config/.env.staging run`."""
    for before, argument in itertools.pairwise(["", *command]):
        flag, _, name = argument.partition("=") if argument.startswith("--") else (before, "", argument)
        if flag.startswith("--env-file") or _FILE_NAME.fullmatch(name.rpartition("/")[2]):
            yield folder.resolve() / name


def _scripts(command: Sequence[str], folder: Path) -> Iterator[Path]:
    """Named as app/main.py, or as a module: app.main, app.main:server or app."""
    for argument in command:
        module = argument.partition(":")[0].replace(".", "/")
        for name in [argument] if argument.endswith(".py") else [f"{module}.py", f"{module}/__main__.py"]:
            with contextlib.suppress(OSError):
                if (folder / name).is_file():
                    yield folder / name


def _read(path: Path) -> dict[str, str]:
    logging.getLogger("dotenv").setLevel(logging.ERROR)  # a line that it cannot parse is the command's business
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        text = io.StringIO(file.read(_LARGEST_FILE))
    values = DotEnv(None, stream=text, override=False).dict()  # as load_dotenv() does: in ${X}, an exported X wins
    return {name: value for name, value in values.items() if value}


log = logging.getLogger(__name__)


class _UnknownDestinationError(Exception):
    pass


class DotenvRouter:
    """`followed` are the upstreams whose URL was taken from `.env`, and `moved` those that a flag has named."""

    is_replay = False

    def __init__(
        self,
        source: Transport,
        dotenv: Dotenv,
        environment: Mapping[str, str],
        followed: Collection[str],
        moved: Collection[str],
    ) -> None:
        self._source = source
        self._dotenv = dotenv
        self._exported = set(environment.values())
        self._followed = set(followed) - set(moved)
        with_a_url = {name for name, sdk in SDKS.items() if any(map(environment.get, sdk.urls))}
        self._unset = SDKS.keys() - with_a_url - set(moved)
        self._announced: set[str] = set()

    def cue(self, exchange: Exchange) -> PreparedCall | None:
        """Puts the URL that the call will go to on the record."""
        try:
            url = self._destination(exchange.upstream, exchange.url, exchange.request)
        except _UnknownDestinationError:
            return None
        return None if url == exchange.url else PreparedCall(replace(exchange, url=url), exchange.request)

    async def answer(self, call: UpstreamRequest) -> ResponseStream:
        try:
            url = self._destination(call.upstream, call.url, call.request)
        except _UnknownDestinationError as error:
            advice = f"Say where the call goes: export the base URL, or add --upstream {call.upstream}=URL."
            body = error_body(api_of(call.request), 400, "unknown_destination", f"nothing was sent: {error}. {advice}")
            return BufferedResponse(400, json_headers(body), body)
        return await self._source.answer(replace(call, url=url))

    async def close(self) -> None:
        await self._source.close()

    def _destination(self, upstream: str, usual_url: str, request: Request) -> str:
        if upstream not in self._followed and not (self._dotenv.others and upstream in self._unset):
            return usual_url
        keys = {*credentials.in_headers(request.headers), *credentials.in_url(request.path)}
        paired = self._paired_urls(upstream, usual_url, keys) if upstream in self._unset else {}
        if upstream in self._unset and set(paired) <= {usual_url}:
            self._refuse_if_a_neighbour_has_a_url(upstream, usual_url, keys)
        is_in_main_file = not keys.isdisjoint(self._dotenv.values.values())
        if not paired:
            # With another key, the command may never have loaded .env, and a guess could send that key astray.
            is_a_guess = upstream in self._followed and keys and not is_in_main_file
            if is_a_guess and not is_loopback(urlsplit(usual_url).netloc):
                raise _UnknownDestinationError(
                    f"{self._dotenv.path} has a base URL for this call, but its key is not from there"
                )
            return usual_url
        url, path = next(iter(paired.items()))
        is_also_elsewhere = is_in_main_file or not keys.isdisjoint(self._exported)
        if len(paired) > 1 or (url != usual_url and is_also_elsewhere):
            raise _UnknownDestinationError(
                f"{path} has a base URL for this call, but the command may not load that file"
            )
        if url != usual_url and url not in self._announced:
            self._announced.add(url)
            log.warning("calls with the key from %s go to its base URL, %s", path, Scrubber().url(url))
        return url

    def _refuse_if_a_neighbour_has_a_url(self, upstream: str, usual_url: str, keys: set[str]) -> None:
        """A file with a base URL and no key may be loaded together with the one beside it that has the key."""
        files = dict(self._dotenv.others)
        if self._dotenv.path:
            files[self._dotenv.path] = self._dotenv.values
        with_the_key = {path: values for path, values in files.items() if not keys.isdisjoint(values.values())}
        if any(self._url_in(values, upstream, usual_url) for values in with_the_key.values()):
            return
        folders = {path.parent for path in with_the_key}
        for path, values in self._dotenv.others.items():
            has_another_url = self._url_in(values, upstream, usual_url) not in (None, usual_url)
            if has_another_url and path.parent in folders and values.keys().isdisjoint(SDKS[upstream].keys):
                raise _UnknownDestinationError(f"{path} has a base URL that may be meant for this call's key")

    def _paired_urls(self, upstream: str, usual_url: str, keys: set[str]) -> dict[str, Path]:
        """The URLs that the files other than `.env` give to these keys, each with its file."""
        paired = {}
        for path, values in self._dotenv.others.items():
            url = self._url_in(values, upstream, usual_url)
            is_a_layer = path.suffix == ".local"  # loaders lay such a file over the one without that ending
            if not keys.isdisjoint(values.values()):
                below = self._dotenv.others.get(path.with_suffix(""), {}) if is_a_layer else {}
                url = url or self._url_in(below, upstream, usual_url)
                if url or is_a_layer:
                    paired[url or usual_url] = path
            elif url and path.name == ".env.local" and values.keys().isdisjoint(SDKS[upstream].keys):
                paired[url] = path  # its URL is for whichever key the command has
        return paired

    def _url_in(self, values: Mapping[str, str], upstream: str, usual_url: str) -> str | None:
        url = next((values[name] for name in SDKS[upstream].urls if is_http_url(values.get(name, ""))), None)
        if url is None:
            return None
        is_the_default = url.rstrip("/") == BUILT_IN_UPSTREAMS[upstream] and upstream not in self._followed
        return usual_url if is_the_default or url.rstrip("/") == usual_url.rstrip("/") else url
