"""The ports, the upstreams and the collector. No key is sent, and no call is made that could cost anything."""

import asyncio
import contextlib
import http.client
from collections.abc import Iterator, Mapping
from urllib.parse import urlsplit

from playhead.cli.checkup.check import Check
from playhead.cli.options import ListenFlags
from playhead.proxy.admission import HEALTH
from playhead.proxy.live import UpstreamTransport
from playhead.proxy.neighbour import LocalServer
from playhead.proxy.server import listen
from playhead.proxy.source import UnreachableError, UpstreamRequest
from playhead.recorder.telemetry.exporter import endpoint_in, protocol_problem, wants_content
from playhead.schemas.config import BUILT_IN_UPSTREAMS, Config, is_http_url
from playhead.schemas.errors import PlayheadError
from playhead.schemas.exchange import Request
from playhead.schemas.home import Home
from playhead.store.owner import dashboard_of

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
