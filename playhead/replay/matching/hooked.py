"""Matches a hooked call whose hook reports more or less than it did when the tape was recorded."""

from typing import Any, NamedTuple

from playhead.replay.matching.differences import Difference, differences
from playhead.replay.matching.take import RecordedCall
from playhead.schemas import own_headers
from playhead.schemas.exchange import Request, header
from playhead.schemas.jsontext import loads_or_none
from playhead.schemas.paths import digest_of, without_paths
from playhead.wire.values import Json, items, obj, text


class HookedRequest(NamedTuple):
    content: Json  # its normal form's
    ignored: list[str]
    uncompared: list[str]

    @classmethod
    def of(cls, request: Request, content: Any) -> "HookedRequest":
        call = obj(loads_or_none(request.body))
        ignored, uncompared = (list(map(text, items(call.get(name)))) for name in ("ignored", "uncompared"))
        return cls(obj(content), ignored, uncompared)

    def differences_from(self, take: RecordedCall, recorded: Any) -> list[Difference]:
        """`recorded` is the take's normal form. What the hook now ignores does not count on the tape either."""
        parts = ("arguments", "objects") if _has_objects(take) else ("arguments",)
        theirs = {part: without_paths(obj(recorded).get(part, {}), self.ignored) for part in parts}
        ours = {part: self.content.get(part, {}) for part in parts}
        unstable = [f"objects.{path}" for path in _unstable_in(take)]
        return list(differences(without_paths(theirs, unstable), without_paths(ours, unstable)))

    def doubt_about(self, take: RecordedCall, recorded: Any) -> str | None:
        if self.uncompared:
            return f"its argument '{self.uncompared[0][:100]}' could not be compared, and is not in ignore="
        objects = obj(self.content.get("objects"))
        for path, digest in _unstable_in(take).items():
            parameter, _, name = path.partition(".")
            theirs = obj(obj(obj(recorded).get("objects")).get(parameter)).get(name)
            ours = obj(objects.get(parameter)).get(name)
            is_ignored = path in self.ignored or parameter in self.ignored
            if not is_ignored and any(differences(theirs, ours)) and digest not in (ours, digest_of(ours)):
                return f"'{path[:100]}' differs, which hooked functions may have caused, and it is not in ignore="
        with_data = [
            name for name, data in objects.items() if not isinstance(data, dict) or data.keys() - {"__class__"}
        ]
        if with_data and not _has_objects(take):
            return f"the tape does not hold the data of '{with_data[0][:100]}', until it is recorded again"
        return None


def _unstable_in(take: RecordedCall) -> Json:
    """The attributes that changed while hooked functions ran, each with a digest of its real value."""
    return obj(obj(loads_or_none(take.body.join())).get("unstable"))


def _has_objects(take: RecordedCall) -> bool:
    """Whether its hook reported objects if it had any. Such a hook also names its thread."""
    names_its_thread = header(take.exchange.request.headers, own_headers.THREAD) is not None
    return names_its_thread or "objects" in obj(loads_or_none(take.body.join()))
