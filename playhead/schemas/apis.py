"""The model APIs that Playhead reads."""

from typing import Literal, TypeGuard

Api = Literal["openai-chat", "openai-responses", "anthropic", "gemini", "openai-embeddings"]


def converses(api: Api | None) -> TypeGuard[Api]:  # TEMP-OLD: use registry.is_conversational
    """Whether a call of this API is a turn of a conversation."""
    return api not in (None, "openai-embeddings")
