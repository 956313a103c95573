"""The private route through which commands query the engine while `serve` has it open."""

import secrets

import msgspec
from fastapi import APIRouter, HTTPException, Request, Response
from starlette.concurrency import run_in_threadpool

from playhead.recorder.service import RecorderService
from playhead.store.database import StoreError
from playhead.store.owner import ROUTE, SECRET_HEADER, Question


def store_routes(recorder: RecorderService, secret: str) -> APIRouter:
    router = APIRouter()

    def answer(question: Question) -> Response:
        try:
            return Response(msgspec.msgpack.encode(recorder.current().query(question.sql, question.parameters)))
        except StoreError as error:
            return Response(str(error), 503)

    @router.post(ROUTE)
    async def query(request: Request) -> Response:
        if not secrets.compare_digest(request.headers.get(SECRET_HEADER, "").encode(), secret.encode()):
            raise HTTPException(401, "this route is for Playhead's own commands.")
        return await run_in_threadpool(answer, msgspec.msgpack.decode(await request.body(), type=Question))

    return router
