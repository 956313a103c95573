"""Reads OpenAI's embeddings API."""

from typing import Any, ClassVar

from playhead.schemas.messages import Message, TextPart
from playhead.schemas.steps import Usage
from playhead.wire.errors import parse_error
from playhead.wire.neutral import ModelResponse
from playhead.wire.providers.base import ItemParser, Provider
from playhead.wire.values import Json, as_dict, first_count, optional_str


def _parse_input(value: Any) -> list[Message]:
    if not isinstance(value, str):  # Input given as token numbers has no text to show.
        return []
    return [Message("user", (TextPart(value),))]


class OpenAIEmbeddingsProvider(Provider):
    """OpenAI's embeddings. A step keeps the model and the usage, and the vectors stay in the raw response."""

    name = "openai-embeddings"
    upstream = "openai"
    is_embedding = True
    path_suffixes = ("/embeddings",)
    prompt_fields: ClassVar[dict[str, ItemParser]] = {"input": _parse_input}
    output_field = "data"
    otel_operation = "embeddings"

    def parse_response(self, document: Json) -> ModelResponse:
        usage = as_dict(document.get("usage"))
        return ModelResponse(
            model=optional_str(document.get("model")),
            usage=Usage(input_tokens=first_count(usage.get("prompt_tokens"), usage.get("total_tokens"))),
            error=parse_error(document),
        )

    def parse_stream(self, events: list[Json]) -> ModelResponse:
        return self.parse_response(events[-1] if events else {})

    def has_output(self, event: Json) -> bool:
        return False
