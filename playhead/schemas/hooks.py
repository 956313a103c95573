"""What a hook posts to the proxy, before a tool runs and after. docs/tools.md describes it."""

from typing import Annotated, Any, ClassVar

from msgspec import Meta, Struct

from playhead.schemas.events import Name


class HookRequest(Struct, frozen=True):
    KIND: ClassVar[str] = "tool call"

    name: Name
    arguments: Any = None
    uncompared: tuple[str, ...] = ()  # the arguments of which the hook could send only the type
    objects: Any = None  # the plain data of `self`, and of the arguments that are objects
    unstable: Any = None  # the attributes that have changed while hooked functions ran, each with a digest
    ignored: tuple[str, ...] = ()  # the parameters and attributes that the hook has left out


class HookedError(Struct, frozen=True):
    message: str
    type: str = ""
    traceback: str = ""


class HookedOutcome(Struct, frozen=True):
    KIND: ClassVar[str] = "tool's outcome"

    result: Any = None
    error: HookedError | None = None
    duration_ms: Annotated[float, Meta(ge=0, le=1e11)] | None = None
    restore: Any = None  # what the hook needs to make the value again; it is the hook's own business


class RestoreFailure(Struct, frozen=True):
    """In a replay: the hook could not make the value or the exception of what the tape has."""

    KIND: ClassVar[str] = "complaint"

    unusable: str
