"""Tells a call's API from the end of its path, so that any host and prefix work."""

import re
from urllib.parse import unquote

from playhead.schemas.apis import Api
from playhead.schemas.exchange import Request, header
from playhead.wire.providers import anthropic, gemini, openai_chat, openai_embeddings, openai_responses
from playhead.wire.providers.base import Dialect

DIALECTS: dict[Api, Dialect] = {
    "openai-chat": openai_chat.DIALECT,
    "openai-responses": openai_responses.DIALECT,
    "openai-embeddings": openai_embeddings.DIALECT,
    "anthropic": anthropic.DIALECT,
    "gemini": gemini.DIALECT,
}

ENDINGS: dict[Api, tuple[str, ...]] = {
    "openai-chat": ("/chat/completions",),
    "openai-responses": ("/responses",),
    "openai-embeddings": ("/embeddings",),
    "anthropic": ("/v1/messages",),
    "gemini": (":generateContent", ":streamGenerateContent"),
}
_GENERATING = ("/completions", "/responses/compact", "/images/generations", "/images/edits")
_BESIDE_THE_APIS = (
    *_GENERATING,
    *("/messages/count_tokens", "/responses/input_tokens", ":countTokens", ":embedContent", ":batchEmbedContents"),
    *("/moderations", "/rerank", "/audio/speech", "/audio/transcriptions", "/audio/translations"),
)
_PROVIDERS_PATH = re.compile(
    r"(?:^|/v1(?:beta)?|/openai)/(?:files|uploads|batches|messages/batches|conversations|threads|assistants"
    r"|vector_stores|videos|images|containers|evals|fine_tuning|realtime|cachedContents)(?:/|$)"
)
_MODEL_IN_PATH = re.compile(r"/(?:models|tunedModels|endpoints)/(.+):\w+$|/deployments/([^/]+)/")


def route_of(request: Request) -> str:
    return unquote(request.path.partition("?")[0]).rstrip("/")


def api_of(request: Request) -> Api | None:
    if request.method != "POST":
        return None
    route = route_of(request)
    for api, endings in ENDINGS.items():
        if route.endswith(endings):
            return api
    # Many other services have a /messages, so without /v1 it takes a second sign.
    if route == "/messages" or (route.endswith("/messages") and header(request.headers, "anthropic-version")):
        return "anthropic"
    on_vertex = "/publishers/anthropic/" in route and route.endswith((":rawPredict", ":streamRawPredict"))
    return "anthropic" if on_vertex and "/count-tokens:" not in route else None


def carries_a_prompt(request: Request) -> bool:
    """For a call of no API that is read here: whether a model's provider is sent the user's text all the same."""
    return request.method == "POST" and route_of(request).endswith(_BESIDE_THE_APIS)


def is_a_providers_path(request: Request) -> bool:
    """Whether the path is one at which providers keep a user's files, batches, conversations and the like."""
    return _PROVIDERS_PATH.search(route_of(request)) is not None


def generates(request: Request) -> bool:
    """For a call of no API that is read here: whether a model writes or draws for it."""
    return request.method == "POST" and route_of(request).endswith(_GENERATING)


def model_in_path(request: Request) -> str | None:
    """Gemini, Vertex and Azure name the model there."""
    found = _MODEL_IN_PATH.search(route_of(request))
    return (found[1] or found[2]) if found else None


def streams_by_path(request: Request) -> bool:
    return route_of(request).endswith((":streamGenerateContent", ":streamRawPredict"))
