"""The one interface behind the relay. A live upstream and a tape both stand behind it."""

from collections.abc import Sequence
from typing import Protocol

from msgspec import Struct

from playhead.schemas.exchange import Request

RawHeaders = Sequence[tuple[bytes, bytes]]


class UnreachableError(Exception):
    """There is no reply at all."""


class CutError(Exception):
    """The reply broke off."""


class Call(Struct, frozen=True):
    upstream: str
    url: str
    request: Request  # as it is to be sent: with its credentials, and its body still encoded


class Answer(Protocol):
    status: int
    headers: RawHeaders
    usage_added: bool  # its stream has a usage chunk that the client must not see
    step: str | None  # for x-playhead-step, when this call is not recorded as a step of its own

    async def read(self) -> tuple[bytes, bool]:
        """The next bytes, and whether they are the last. Raises CutError."""

    def close(self) -> None: ...


class Source(Protocol):
    is_recording: bool

    async def answer(self, call: Call) -> Answer:
        """Raises UnreachableError, or CutError to leave the client with no reply at all."""

    async def close(self) -> None: ...
