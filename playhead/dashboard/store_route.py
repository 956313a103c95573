"""The private routes through which commands reach the engine while `serve` has it open."""

import secrets
from collections.abc import Callable

import msgspec
from fastapi import APIRouter, HTTPException, Request, Response
from starlette.concurrency import run_in_threadpool

from playhead.recorder.service import RecorderService
from playhead.schemas.errors import PlayheadError
from playhead.store.owner import ROUTES, SECRET_HEADER, QueryRequest


def store_routes(recorder: RecorderService, secret: str) -> APIRouter:
    router, read = APIRouter(), msgspec.msgpack.Decoder(QueryRequest).decode

    def query(body: bytes) -> bytes:
        question = read(body)
        return msgspec.msgpack.encode(recorder.current().query(question.sql, question.parameters))

    ways: dict[str, Callable[[bytes], bytes]] = {
        "query": query,
        "read-only": lambda body: recorder.current().read_only(read(body).sql),
        "delete": lambda body: msgspec.msgpack.encode(recorder.delete(msgspec.msgpack.decode(body, type=list[str]))),
    }

    @router.post(ROUTES + "{way}")
    async def answer(request: Request, way: str) -> Response:
        is_ours = secrets.compare_digest(request.headers.get(SECRET_HEADER, "").encode(), secret.encode())
        if not is_ours or way not in ways:
            raise HTTPException(401, "this route is for Playhead's own commands.")
        try:
            return Response(await run_in_threadpool(ways[way], await request.body()))
        except PlayheadError as error:
            return Response(str(error), 503)

    return router
