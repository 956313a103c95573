"""Recognises the calls that a provider bills although Playhead does not parse them, such as those for images."""

import re
from typing import NamedTuple

from msgspec.structs import replace

from playhead.schemas.exchange import Request, get_header
from playhead.schemas.settings import BUILT_IN_UPSTREAMS
from playhead.wire.neutral import ModelResponse
from playhead.wire.paths import bare_path, model_in_path
from playhead.wire.providers.openai_common import parse_billing, parse_image_units, parse_usage
from playhead.wire.providers.registry import RESPONSES_API, get_provider
from playhead.wire.responses import split_documents
from playhead.wire.values import Json, as_dict, load_object, optional_str

UNNAMED_MODEL = "(no model named)"

_ALWAYS_BILLED = re.compile(
    r"(?:/responses/compact|/images/(?:generations|edits|variations)|/audio/(?:speech|transcriptions|translations)"
    r"|/model/(?P<model>[^.]+\..+)/invoke[a-z-]*"
    r"|:(?:embedContent|batchEmbedContents|batchGenerateContent|generateImages))$"
)
# These paths are billed at a model provider, but other services may use them too.
_BILLED_IF_PROVIDER = re.compile(
    r"(?:/(?:completions|v1/complete|rerank|ocr|videos|remix|batches|cachedContents)"
    r"|(?<!/api)/(?:embed|chat|generate)"  # Under /api, a call that is not parsed only loads one of Ollama's models.
    r"|/(?:runs|submit_tool_outputs|fine_tuning/jobs|realtime/(?:client_secrets|sessions|calls))"
    r"|:(?:predict|predictLongRunning))$"
)
_PROVIDER_SDK_AGENT = re.compile(r"(?:Async)?(?:(?:Azure)?OpenAI|Anthropic\w*)/|google-genai")
_MODEL_IN_FORM = re.compile(rb'name="model"\r\n(?:[^\r\n]+\r\n)*\r\n([^\r\n]{1,300})')


class BilledCall(NamedTuple):
    """A call that is billed, or may be billed."""

    model: str
    is_sure: bool
    """If this is false, the call counts as billed only if its response reports a usage."""


def detect_billed_call(upstream: str, request: Request) -> BilledCall | None:
    """Detect a billed call and its model. Return None if the call is not billed."""
    if request.method != "POST":
        return None
    path = bare_path(request)
    if match := _ALWAYS_BILLED.search(path):
        return BilledCall(match["model"] or _find_model(request), is_sure=True)
    if not _BILLED_IF_PROVIDER.search(path):
        return None
    is_from_provider_sdk = _PROVIDER_SDK_AGENT.match(get_header(request.headers, "user-agent") or "") is not None
    return BilledCall(_find_model(request), is_sure=upstream in BUILT_IN_UPSTREAMS or is_from_provider_sdk)


def is_compaction(request: Request) -> bool:
    """Whether a call asks OpenAI to summarize a history.

    The body of such a call has the format of the `RESPONSES_API`.
    """
    return request.method == "POST" and bare_path(request).endswith("/responses/compact")


def _find_model(request: Request) -> str:
    """Look for the model in a JSON body, in the path, and in a multipart form."""
    if model := optional_str(load_object(request.body).get("model")) or model_in_path(request):
        return model
    if match := _MODEL_IN_FORM.search(request.body):
        return match[1].decode("utf-8", "replace")
    return UNNAMED_MODEL


def parse_billed_response(request: Request, body: bytes) -> ModelResponse:
    """Read the usage of a billed call, if the usage is in OpenAI's format. For a compaction, also read the output
    message.
    """
    document = _find_usage_document(split_documents(body))
    reported = as_dict(document.get("usage"))
    billing = parse_billing(reported, document.get("service_tier"))
    if "/images/" in request.path:
        billing = replace(billing, units=parse_image_units(reported))
    return ModelResponse(
        id=optional_str(document.get("id")),
        model=optional_str(document.get("model")),
        message=get_provider(RESPONSES_API).parse_response({"output": document.get("output")}).message,
        usage=parse_usage(reported),
        billing=billing,
    )


def _find_usage_document(documents: list[Json]) -> Json:
    """Return the last document that has a usage, or else the last document of all."""
    for document in reversed(documents):
        if document.get("usage"):
            return document
    return documents[-1] if documents else {}
