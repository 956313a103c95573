"""The list of model APIs, and the functions that find the right one."""

from typing import ClassVar, TypeGuard

from playhead.schemas.errors import PlayheadError
from playhead.schemas.exchange import Request
from playhead.schemas.messages import Api
from playhead.wire.errors import parse_error
from playhead.wire.neutral import ModelResponse
from playhead.wire.paths import bare_path
from playhead.wire.providers import (
    anthropic,
    bedrock,
    gemini,
    gemini_interactions,
    ollama,
    openai_chat,
    openai_embeddings,
    openai_responses,
    otel,
)
from playhead.wire.providers.base import ItemParser, Provider
from playhead.wire.translation.base import Translation
from playhead.wire.values import Json

PROVIDERS: dict[Api, Provider] = {
    provider.name: provider
    for provider in (
        openai_chat.OpenAIChatProvider(),
        openai_responses.OpenAIResponsesProvider(),
        anthropic.AnthropicProvider(),
        bedrock.BedrockProvider(),
        gemini.GeminiProvider(),
        gemini_interactions.GeminiInteractionsProvider(),
        ollama.OllamaChatProvider(),
        ollama.OllamaGenerateProvider(),
        ollama.OllamaEmbedProvider(),
        openai_embeddings.OpenAIEmbeddingsProvider(),
        otel.OtelProvider(),
        otel.OtelEmbeddingsProvider(),
    )
}
"""Every API, by name. A call belongs to the first that matches it."""

DEFAULT_API: Api = openai_chat.OpenAIChatProvider.name
"""The API to assume when nothing says otherwise, since most servers offer it."""
RESPONSES_API: Api = openai_responses.OpenAIResponsesProvider.name
"""The API in whose format compactions and background responses are written."""


class _UnknownProvider(Provider):
    """Supplies the defaults for a call that belongs to no known API, so that callers need no special case."""

    path_suffixes = ()
    prompt_fields: ClassVar[dict[str, ItemParser]] = {}
    output_field = ""

    def parse_response(self, document: Json) -> ModelResponse:
        return ModelResponse(error=parse_error(document))

    def parse_stream(self, events: list[Json]) -> ModelResponse:
        return ModelResponse()

    def has_output(self, event: Json) -> bool:
        return False


_UNKNOWN = _UnknownProvider()


def detect_api(request: Request) -> Api | None:
    """Return the API that a request calls, or None if it calls no known API."""
    if request.method != "POST":
        return None
    path = bare_path(request)
    for provider in PROVIDERS.values():
        if provider.matches(request, path):
            return provider.name
    return None


def get_provider(api: Api | None) -> Provider:
    """Look up an API by name. None, or a name that is not known, gives a provider with all the defaults."""
    if api is None:
        return _UNKNOWN
    return PROVIDERS.get(api, _UNKNOWN)


def get_translation(api: Api, body: Json | None = None) -> Translation:
    """Return the `Translation` that writes an API. Raises PlayheadError for an API that Playhead can only read.

    To edit or answer a request, pass its `body`, since an API may have several forms. Without a body, you get the form
    in which new requests are written.
    """
    translation = get_provider(api).translation_for(body or {})
    if translation is None:
        raise PlayheadError(f"Playhead cannot edit or translate calls of the API '{api}'. Replay them unchanged.")
    return translation


def is_conversational(api: Api | None) -> TypeGuard[Api]:
    """Whether a call of this API is a turn of a conversation."""
    return api is not None and not get_provider(api).is_embedding


def is_embedding(api: Api | None) -> bool:
    """Whether a call of this API returns vectors, and so has no output tokens."""
    return get_provider(api).is_embedding


def embedding_apis() -> list[Api]:
    return [provider.name for provider in PROVIDERS.values() if provider.is_embedding]


def apis_of_upstream(name: str) -> list[Api]:
    """List the APIs whose maker runs the built-in upstream of this name."""
    return [provider.name for provider in PROVIDERS.values() if provider.upstream == name]


def complete_url(upstream: str, address: str) -> str:
    """Turn an address into a URL, if the clients of this built-in upstream accept it in a shorter form."""
    apis = apis_of_upstream(upstream)
    if not apis or not address:
        return address
    return get_provider(apis[0]).complete_url(address)


def offers_makers_apis(upstream: str, url: str) -> bool:
    """Whether a built-in upstream still has its maker's APIs when it is given this URL."""
    return all(get_provider(api).is_offered_at(url) for api in apis_of_upstream(upstream))


def find_price_list(model: str) -> str | None:
    """Return the id of the price list whose seller is the only one to name models in this way."""
    for provider in PROVIDERS.values():
        if provider.model_pattern and provider.model_pattern.fullmatch(model):
            return provider.price_list_id
    return None


def protocol_headers() -> set[str]:
    """Name the headers that change how a body is read, in any API. Gateways accept them across APIs."""
    names: set[str] = set()
    for provider in PROVIDERS.values():
        names.update(provider.protocol_headers)
    return names
