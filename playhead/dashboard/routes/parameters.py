"""The parameters that several routes take."""

from typing import Annotated
from urllib.parse import parse_qsl

from fastapi import Depends, HTTPException, Path, Query, Request

from playhead.schemas.events import MAX_POST_BYTES

RunName = Annotated[str, Path(description="A run's whole id, or `last`.")]
Tags = Annotated[list[str] | None, Query(description="KEY=VALUE, or KEY for any value. It may be repeated.")]
Since = Annotated[str, Query(description="Such as 30m, 7d or 2026-12-24T18:00Z.")]


async def _small_body(request: Request) -> bytes:
    body = b""
    async for chunk in request.stream():
        if len(body := body + chunk) > MAX_POST_BYTES:
            raise HTTPException(413, f"the body is over {MAX_POST_BYTES // 2**20} MB. Shorten its texts.")
    return body


Posted = Annotated[bytes, Depends(_small_body)]


async def _form(body: Posted) -> dict[str, str]:
    return dict(parse_qsl(body.decode("utf-8", "replace")))


Form = Annotated[dict[str, str], Depends(_form)]
