"""The routes through which commands on other machines use the store. See `playhead.operations`.

They are not part of the documented API, and may change in any release.
"""

import contextlib
import functools
import inspect
import tempfile
from typing import IO, Any, get_type_hints

import msgspec
from fastapi import HTTPException, Request, Response
from fastapi.responses import StreamingResponse
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect

from playhead.dashboard.routing import AppServices, RouteRegistry
from playhead.dashboard.services import Services
from playhead.formats.tape import max_tape_bytes
from playhead.operations.catalog import Operation, find_operation
from playhead.operations.local import LocalStore
from playhead.operations.messages import MEDIA_TYPE, PATH, ReceivedBody, write_message
from playhead.schemas.callers import Permission
from playhead.store.database import Database

# Only an admin can send whole runs. Any other body holds filters, ids or a page of summaries.
_MAX_SMALL_BODY_BYTES = 16 * 2**20
_CHUNK_BYTES = 2**16

routes = RouteRegistry("Commands")


class _CallersStore(LocalStore):
    """The server's store, as one request's caller may use it."""

    def __init__(self, services: Services) -> None:
        super().__init__(services.recorder.home, services.recorder.config, services.caller)
        self._services = services

    def database(self) -> Database:
        return self._services.database()

    def cancel_jobs(self, run_ids: list[str]) -> None:
        for job in self._services.jobs.newest_first():
            if job.run in run_ids or job.id in run_ids:
                self._services.jobs.cancel(job.id)


@routes.unlisted("POST", PATH + "/read/{name}", needs=Permission.READ)
async def call_to_read(request: Request, services: AppServices, name: str) -> Response:
    return await _respond(request, services, find_operation(name, Permission.READ), _MAX_SMALL_BODY_BYTES)


@routes.unlisted("POST", PATH + "/score/{name}", needs=Permission.SCORE)
async def call_to_score(request: Request, services: AppServices, name: str) -> Response:
    return await _respond(request, services, find_operation(name, Permission.SCORE), _MAX_SMALL_BODY_BYTES)


@routes.unlisted("POST", PATH + "/manage/{name}", needs=Permission.MANAGE)
async def call_to_manage(request: Request, services: AppServices, name: str) -> Response:
    return await _respond(request, services, find_operation(name, Permission.MANAGE), max_tape_bytes())


async def _respond(request: Request, services: Services, operation: Operation | None, max_bytes: int) -> Response:
    if operation is None:
        raise HTTPException(422, "the server does not know this command.")
    with tempfile.SpooledTemporaryFile(_MAX_SMALL_BODY_BYTES, dir=str(services.recorder.home.path)) as body:
        await _receive(request, body, max_bytes)
        result = await run_in_threadpool(_call, services, operation, body)
    return StreamingResponse(write_message(result), media_type=MEDIA_TYPE)


async def _receive(request: Request, body: IO[bytes], max_bytes: int) -> None:
    try:
        async for chunk in request.stream():
            if body.tell() + len(chunk) > max_bytes:
                raise HTTPException(413, f"the server takes at most {max_bytes // 2**20} MB at once. Send fewer runs.")
            body.write(chunk)
    except ClientDisconnect:
        raise HTTPException(400, "the upload was cut short. Run the command again.") from None
    except OSError as error:
        raise HTTPException(507, f"the server cannot hold the upload: {error.strerror}. Free space on it.") from None
    body.seek(0)


def _call(services: Services, operation: Operation, body: IO[bytes]) -> object:
    first, *_ = inspect.signature(operation).parameters
    types = get_type_hints(operation)
    try:
        arguments = _read_arguments(ReceivedBody(iter(functools.partial(body.read, _CHUNK_BYTES), b"")), operation)
    except (ValueError, TypeError) as error:
        raise HTTPException(422, f"the server does not understand this command: {str(error)[:200]}.") from None

    with contextlib.closing(_CallersStore(services)) as store:
        if types[first] is LocalStore:
            return store.perform(operation, **arguments)
        return store.read(operation, **arguments)


def _read_arguments(message: ReceivedBody, operation: Operation) -> dict[str, Any]:
    """Return a message's arguments as the types that an operation takes. Raises ValueError or TypeError."""
    given = message.convert(message.value, dict[str, Any])
    inspect.signature(operation).bind(None, **given)
    types = get_type_hints(operation)
    arguments = {name: message.convert(value, types[name]) for name, value in given.items()}
    for name, value in given.items():
        _check_nothing_is_ignored(value, arguments[name])
    return arguments


def _check_nothing_is_ignored(given: object, understood: object) -> None:
    """Refuse a filter that only a newer release has. To ignore it would select more runs than the user meant."""
    if not isinstance(given, dict):
        return
    known = msgspec.to_builtins(understood)
    for field, value in given.items():
        if value and field not in known:
            raise ValueError(f"it has no `{field}`")
