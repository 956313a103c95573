"""OpenAI's embeddings. The vectors stay in the raw reply; the step keeps the model and the usage."""

from typing import Any

from playhead.schemas.messages import Message, TextPart
from playhead.schemas.runs import Usage
from playhead.wire.errors import error_in
from playhead.wire.providers.base import Dialect, ModelResponse
from playhead.wire.values import Json, count, obj, word


def _read_input(value: Any) -> list[Message]:
    """Input given as token numbers has no text to show."""
    return [Message("user", (TextPart(value),))] if isinstance(value, str) else []


def _read_reply(document: Json) -> ModelResponse:
    usage = obj(document.get("usage"))
    tokens = count(usage.get("prompt_tokens"), usage.get("total_tokens"))
    return ModelResponse(model=word(document.get("model")), usage=Usage(input_tokens=tokens), error=error_in(document))


DIALECT = Dialect(
    fields={"input": _read_input},
    answer_field="data",
    read_reply=_read_reply,
    read_stream=lambda events: _read_reply(events[-1] if events else {}),
    has_token=lambda event: False,
    terminal=None,
)
