"""Holds a request against one that the engine composed.

No agent would spell a history just as the engine does, so there its messages count by what they say.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from playhead.replay.matching.differences import Difference, differences
from playhead.replay.matching.normal_form import blanked, normal_form
from playhead.schemas.apis import Api
from playhead.schemas.exchange import Request
from playhead.schemas.messages import MediaPart, Message, ToolCallPart, ToolResultPart
from playhead.schemas.pieces import cut
from playhead.schemas.process import Started
from playhead.schemas.recording import Recording
from playhead.wire.prompts import PromptReader
from playhead.wire.values import Json, obj

_READ_AS_MESSAGES = frozenset(
    {"messages", "input", "contents", "system", "instructions", "systemInstruction", "system_instruction"}
    | {"previous_response_id", "conversation"}
)


def is_composed(recording: Recording) -> bool:
    started = Started.among(recording.events)
    return bool(started and started.replay_of and not started.command)


def unlike(api: Api, composed: Request, received: Request, ignores: Sequence[re.Pattern[str]]) -> list[Difference]:
    (ours, _), (theirs, is_partial) = (_meaning(api, one, ignores) for one in (composed, received))
    if is_partial:  # the engine sends whole what the agent leaves with the provider
        turns = [at for at, said in enumerate(ours["history"]) if "assistant" in said or "call" in said]
        ours["history"] = ours["history"][max(turns, default=-1) + 1 :]
    return list(differences(ours, theirs))


def _meaning(api: Api, request: Request, ignores: Sequence[re.Pattern[str]]) -> tuple[Json, bool]:
    prompt = PromptReader(is_bounded=False).read(api, request, cut(request.body))
    rest = {key: one for key, one in obj(normal_form(request, ignores).content).items() if key not in _READ_AS_MESSAGES}
    system = "\n\n".join(one.text for one in prompt.messages if one.role == "system")
    history = [said for one in prompt.messages if one.role != "system" for said in _said_in(one)]
    return rest | blanked({"system": system, "history": history}, ignores), bool(
        prompt.continues or prompt.conversation
    )


def _said_in(message: Message) -> Iterator[dict[str, Any]]:
    if text := message.text.strip():
        yield {message.role: text}
    for part in message.actions:
        if isinstance(part, ToolCallPart):
            yield {"call": part.name, "arguments": part.arguments}
        elif isinstance(part, ToolResultPart):
            yield {"result": part.text}
        elif isinstance(part, MediaPart):
            yield {"attachment": part.data or part.url}
