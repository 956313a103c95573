"""Reads and rewrites the paths of calls to model providers.

Only the end of a path is ever tested, so that any host and any prefix work.
"""

import re
from urllib.parse import quote, unquote

from playhead.schemas.exchange import Request

# These calls belong to no API that Playhead parses.
_GENERATION_SUFFIXES = ("/completions", "/responses/compact", "/images/generations", "/images/edits")
_PROMPT_SUFFIXES = (
    *_GENERATION_SUFFIXES,
    *("/messages/count_tokens", "/responses/input_tokens", ":countTokens", ":embedContent", ":batchEmbedContents"),
    *("/moderations", "/rerank", "/audio/speech", "/audio/transcriptions", "/audio/translations"),
)
_STORAGE_PATH = re.compile(
    r"(?:^|/v1(?:beta)?|/openai)/(?:files|uploads|batches|messages/batches|conversations|threads|assistants"
    r"|vector_stores|videos|images|containers|evals|fine_tuning|realtime|cachedContents)(?:/|$)"
)

BEDROCK_CALL = re.compile(
    r"/model/(?P<model>.{1,2048})/(?P<operation>converse(?:-stream)?|invoke(?:-with-response-stream)?)$"
)
"""The end of the decoded path of a call to a model on Bedrock. A model's ARN has slashes."""

_BEDROCK_PROMPT = re.compile(r"/model/[\w-]+[.:].{1,2048}/(?:invoke[a-z-]*|count-tokens)$")
_STREAM_SUFFIXES = (":streamGenerateContent", ":streamRawPredict", "/converse-stream", "/invoke-with-response-stream")
_MODEL_IN_PATH = re.compile(r"/(?:models|tunedModels|endpoints)/(.+):\w+$|/deployments/([^/]+)/")
_GOOGLE_METHOD = re.compile(r"/(?:models|tunedModels|endpoints)/.+(?::|%3[Aa])(?P<method>\w+)/?$")
_AZURE_DEPLOYMENT = re.compile(r"(?<=/deployments/)[^/]+(?=/)")
_VERTEX_RAW_PREDICT = re.compile(r"(?::|%3A)(?:streamR|r)awPredict/?(?:\?|$)", re.IGNORECASE)
_VERSION_PREFIX = re.compile(r"/v\d\w*(?=/)")


def bare_path(request: Request) -> str:
    """Return a request's path, decoded, without its query or a final slash."""
    return unquote(request.path.partition("?")[0]).rstrip("/")


def carries_a_prompt(request: Request) -> bool:
    """Whether a call that Playhead does not parse still sends the user's text to a model's provider."""
    path = bare_path(request)
    return request.method == "POST" and (path.endswith(_PROMPT_SUFFIXES) or bool(_BEDROCK_PROMPT.search(path)))


def generates_output(request: Request) -> bool:
    """Whether a call that Playhead does not parse asks a model to generate text or an image."""
    return request.method == "POST" and bare_path(request).endswith(_GENERATION_SUFFIXES)


def is_provider_storage(request: Request) -> bool:
    """Whether the path is one where providers keep a user's files, batches, conversations and the like."""
    return _STORAGE_PATH.search(bare_path(request)) is not None


def is_vertex_raw_predict(path: str) -> bool:
    """Whether this is Anthropic's API as Vertex AI offers it, with a body that no other host accepts."""
    return _VERTEX_RAW_PREDICT.search(path) is not None


def streams_by_path(request: Request) -> bool:
    """Whether the path asks for a stream. Gemini, Vertex AI and Bedrock have a separate method for that."""
    return bare_path(request).endswith(_STREAM_SUFFIXES)


def model_in_path(request: Request) -> str | None:
    """Return the model that the path names, as it does for Gemini, Vertex AI and Azure."""
    match = _MODEL_IN_PATH.search(bare_path(request))
    if not match:
        return None
    return match[1] or match[2]


def replace_model(path: str, model: str) -> str:
    """Replace the model in a path. A path that names no model is returned unchanged."""
    endpoint, question_mark, query = path.partition("?")
    if google := _GOOGLE_METHOD.search(endpoint):
        endpoint = endpoint[: google.start()] + google_model_suffix(endpoint, model)
    else:
        endpoint = _AZURE_DEPLOYMENT.sub(quote(model, safe=""), endpoint)
    return endpoint + question_mark + query


def google_model_suffix(endpoint: str, model: str) -> str:
    """Build `/models/MODEL:METHOD` with the method of `endpoint`. The result is empty if `endpoint` does not have this
    form.
    """
    google = _GOOGLE_METHOD.search(endpoint)
    if not google:
        return ""
    name = quote(model.removeprefix("models/"), safe="/@")
    if ".." in name.split("/"):  # A model's name must not lead to another path.
        name = name.replace("/", "%2F")
    return f"/models/{name}:{google['method']}"


def version_prefix(endpoint: str) -> str:
    """Return the version at the start of a path, such as `/v1`, or an empty string."""
    match = _VERSION_PREFIX.match(endpoint)
    return match[0] if match else ""


def add_portable_query(endpoint: str, query: str) -> str:
    """Append a query for another host. Azure's `api-version` means nothing there, and is left out."""
    pairs = [pair for pair in query.split("&") if pair and not pair.startswith("api-version=")]
    if not pairs:
        return endpoint
    return f"{endpoint}?{'&'.join(pairs)}"
