"""The parts of aiohttp and uvicorn that the relay uses although they are not public.

If one of these fails after an upgrade, adapt `proxy/server.py` or `proxy/transports/upstream.py`, and only then raise
the version's bound in `pyproject.toml`.
"""

import asyncio
import inspect
import tomllib
from pathlib import Path
from unittest.mock import Mock

import aiohttp
import pytest
import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.server import ServerState

from playhead.proxy.server import HttpProtocol, Server


@pytest.mark.parametrize("package", ["aiohttp", "uvicorn"])
def test_the_version_has_an_upper_bound(package):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text("utf-8"))["project"]
    [requirement] = [line for line in project["dependencies"] if line.startswith(package)]
    assert "<" in requirement


def test_aiohttp_has_the_switch_for_its_own_retries():
    async def read_switch():
        async with aiohttp.ClientSession() as session:
            return session._retry_connection

    assert asyncio.run(read_switch()) is True
    assert "self._retry_connection" in inspect.getsource(aiohttp.client)


def test_aiohttp_still_holds_the_bytes_from_before_a_break():
    async def read_after_break():
        reader = aiohttp.StreamReader(Mock(), 2**16, loop=asyncio.get_running_loop())
        reader.feed_data(b"before the break")
        reader.set_exception(aiohttp.ClientPayloadError())
        with pytest.raises(aiohttp.ClientPayloadError):
            await reader.readany()
        return reader._read_nowait(-1)

    assert asyncio.run(read_after_break()) == b"before the break"


@pytest.mark.parametrize(
    ("ours", "theirs", "names"),
    [
        (Server, uvicorn.Server, ["main_loop", "shutdown", "capture_signals"]),
        (HttpProtocol, HttpToolsProtocol, ["on_message_begin", "on_headers_complete", "on_message_complete"]),
        (HttpProtocol, HttpToolsProtocol, ["connection_made", "connection_lost", "data_received"]),
    ],
)
def test_uvicorn_has_the_methods_that_are_overridden(ours, theirs, names):
    for name in names:
        our_parameters = list(inspect.signature(vars(ours)[name]).parameters)
        assert list(inspect.signature(getattr(theirs, name)).parameters) == our_parameters


def test_uvicorn_calls_the_server_methods_that_are_overridden():
    source = inspect.getsource(uvicorn.Server)
    for call in ("self.main_loop()", "self.shutdown(", "self.capture_signals()"):
        assert call in source


def test_uvicorn_has_the_state_that_is_read():
    async def app(scope, receive, send):
        raise NotImplementedError

    async def new_protocol(config):
        return HttpToolsProtocol(config, ServerState(), {})

    server = Server(app, grace_seconds=1)
    protocol = asyncio.run(new_protocol(server.config))
    assert {"client", "server", "connections", "cycle", "loop", "scope", "transport"} <= vars(protocol).keys()
    assert {"connections", "tasks"} <= vars(server.server_state).keys()
    assert {"should_exit", "force_exit"} <= vars(server).keys()
