"""The name of a model API."""

from typing import TypeGuard

Api = str
"""A name such as `openai-chat`. The names are those in `wire.providers.registry.PROVIDERS`, so that adding an API needs
no change here. `config.validate` refuses settings that use any other."""


def converses(api: Api | None) -> TypeGuard[Api]:  # TEMP-OLD: use registry.is_conversational
    return api not in (None, "openai-embeddings")
