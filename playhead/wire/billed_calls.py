"""The calls that a provider bills and that belong to no API which is read here, such as those for images."""

import re
from typing import NamedTuple

from msgspec.structs import replace

from playhead.schemas.exchange import Request, header
from playhead.schemas.jsontext import loads_or_none
from playhead.schemas.settings import BUILT_IN_UPSTREAMS
from playhead.wire.providers.base import ModelResponse
from playhead.wire.providers.openai_content import image_units, read_billing, read_usage
from playhead.wire.providers.openai_responses import DIALECT as RESPONSES
from playhead.wire.providers.registry import model_in_path, route_of
from playhead.wire.responses import events_in, is_stream
from playhead.wire.values import obj, word

UNNAMED_MODEL = "(no model named)"

_ALWAYS_BILLED = re.compile(
    r"(?:/responses/compact|/images/(?:generations|edits|variations)|/audio/(?:speech|transcriptions|translations)"
    r"|/model/(?P<model>[^.]+\..+|.+(?=/converse))/(?:converse|invoke)[a-z-]*"
    r"|:(?:embedContent|batchEmbedContents|batchGenerateContent|generateImages))$"
)
_BILLED_BY_A_PROVIDER = re.compile(  # any other service may have these paths too
    r"(?:/(?:completions|rerank|embed|chat|generate|ocr|videos|remix|batches|interactions|cachedContents)"
    r"|/(?:runs|submit_tool_outputs|fine_tuning/jobs)|:(?:predict|predictLongRunning))$"
)
_PROVIDERS_SDK = re.compile(r"(?:Async)?(?:(?:Azure)?OpenAI|Anthropic\w*)/|google-genai")
_MODEL_IN_A_FORM = re.compile(rb'name="model"\r\n(?:[^\r\n]+\r\n)*\r\n([^\r\n]{1,300})')


def is_compaction(request: Request) -> bool:
    return request.method == "POST" and route_of(request).endswith("/responses/compact")


class BilledCall(NamedTuple):
    model: str
    is_sure: bool  # or it is billed only if its reply has a usage


def billed_call(upstream: str, request: Request) -> BilledCall | None:
    """None for a call that is not billed."""
    if request.method != "POST":
        return None
    route = route_of(request)
    if found := _ALWAYS_BILLED.search(route):
        return BilledCall(found["model"] or _model_of(request) or UNNAMED_MODEL, is_sure=True)
    if not _BILLED_BY_A_PROVIDER.search(route):
        return None
    is_from_an_sdk = _PROVIDERS_SDK.match(header(request.headers, "user-agent") or "") is not None
    return BilledCall(_model_of(request) or UNNAMED_MODEL, is_sure=upstream in BUILT_IN_UPSTREAMS or is_from_an_sdk)


def _model_of(request: Request) -> str | None:
    if named := word(obj(loads_or_none(request.body)).get("model")) or model_in_path(request):
        return named
    in_a_form = _MODEL_IN_A_FORM.search(request.body)
    return in_a_form[1].decode("utf-8", "replace") if in_a_form else None


def read_billed_reply(request: Request, body: bytes) -> ModelResponse:
    """Its usage, if that has OpenAI's form. A compaction has a message too."""
    documents = [obj(event) for event, _ in events_in(body)] if is_stream(body) else [obj(loads_or_none(body))]
    document = next((one for one in reversed(documents) if one.get("usage")), documents[-1] if documents else {})
    reported = obj(document.get("usage"))
    billing = read_billing(reported, document.get("service_tier"))
    if "/images/" in request.path:
        billing = replace(billing, units=image_units(reported))
    return ModelResponse(
        id=word(document.get("id")),
        model=word(document.get("model")),
        message=RESPONSES.read_reply({"output": document.get("output")}).message,
        usage=read_usage(reported),
        billing=billing,
    )
