"""The calls that a provider bills and that belong to no API which is read here, such as those for images."""

import re

from playhead.schemas.exchange import Request
from playhead.schemas.jsontext import loads_or_none
from playhead.wire.apis import model_in_path, route_of
from playhead.wire.dialect import Reply
from playhead.wire.openai_responses import DIALECT as RESPONSES
from playhead.wire.openai_usage import read_billing, read_usage
from playhead.wire.replies import events_in, is_stream
from playhead.wire.values import obj, word

UNNAMED_MODEL = "(no model named)"

_SURELY_BILLED = re.compile(
    r"(?:/responses/compact|/images/(?:generations|edits|variations)|/audio/(?:speech|transcriptions|translations)"
    r"|/messages/batches|/threads(?:/[^/]+)?/runs|/model/(?P<model>.+)/(?:converse|invoke)[a-z-]*"
    r"|:(?:embedContent|batchEmbedContents|batchGenerateContent|generateImages))$"
)
_BILLED_WITH_A_MODEL = re.compile(  # any service may have these paths
    r"(?:/(?:completions|rerank|embed|chat|generate|ocr|videos|batches|interactions|cachedContents)"
    r"|:(?:predict|predictLongRunning))$"
)
_MODEL_IN_A_FORM = re.compile(rb'name="model"\r\n(?:[^\r\n]+\r\n)*\r\n([^\r\n]{1,300})')


def is_compaction(request: Request) -> bool:
    return request.method == "POST" and route_of(request).endswith("/responses/compact")


def billed_model(request: Request) -> str | None:
    """The model that a billed call asks for. None for a call that is not billed."""
    if request.method != "POST":
        return None
    route = route_of(request)
    if sure := _SURELY_BILLED.search(route):
        return sure["model"] or _model_of(request) or UNNAMED_MODEL
    if not _BILLED_WITH_A_MODEL.search(route):
        return None
    is_a_batch = b'"input_file_id"' in request.body
    return UNNAMED_MODEL if is_a_batch else _model_of(request)


def _model_of(request: Request) -> str | None:
    if named := word(obj(loads_or_none(request.body)).get("model")) or model_in_path(request):
        return named
    in_a_form = _MODEL_IN_A_FORM.search(request.body)
    return in_a_form[1].decode("utf-8", "replace") if in_a_form else None


def read_billed_reply(body: bytes) -> Reply:
    """Its usage, if that has OpenAI's form. A compaction has a message too."""
    documents = [obj(event) for event, _ in events_in(body)] if is_stream(body) else [obj(loads_or_none(body))]
    document = next((one for one in reversed(documents) if one.get("usage")), documents[-1] if documents else {})
    reported = obj(document.get("usage"))
    return Reply(
        id=word(document.get("id")),
        model=word(document.get("model")),
        message=RESPONSES.read_reply({"output": document.get("output")}).message,
        usage=read_usage(reported),
        billing=read_billing(reported, document.get("service_tier")),
    )
