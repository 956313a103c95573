"""Every finish reason and usage field of the installed SDKs is accounted for, so that a new one fails here."""

import enum
import typing

import anthropic.types
import anthropic.types.beta
import openai.types
import openai.types.responses
import pydantic
import pytest
from google.genai import types as gemini
from openai.types.chat import chat_completion, chat_completion_chunk
from pydantic.alias_generators import to_camel

from playhead.wire.neutral import FINISH_BY_REASON
from playhead.wire.providers.registry import PROVIDERS


def leaves(kind, path=()):
    """Each field's path, with its type or the values that it may have. 0 stands for an item of a list."""
    if isinstance(kind, type) and issubclass(kind, pydantic.BaseModel):
        kind.model_rebuild()
        for name, field in kind.model_fields.items():
            yield from leaves(field.annotation, (*path, name))
    elif isinstance(kind, type) and issubclass(kind, enum.Enum):
        yield path, [member.value for member in kind]
    elif typing.get_origin(kind) is typing.Literal:
        yield path, list(typing.get_args(kind))
    elif typing.get_origin(kind) is list:
        yield from leaves(typing.get_args(kind)[0], (*path, 0))
    elif typing.get_origin(kind) is typing.Annotated:
        yield from leaves(typing.get_args(kind)[0], path)
    elif options := typing.get_args(kind):
        for option in options:
            yield from leaves(option, path)
    elif kind is not type(None):
        yield path, kind


@pytest.mark.parametrize(
    "kind",
    [
        chat_completion.Choice.model_fields["finish_reason"].annotation,
        chat_completion_chunk.Choice.model_fields["finish_reason"].annotation,
        openai.types.responses.ResponseStatus,
        openai.types.responses.response.IncompleteDetails,
        anthropic.types.StopReason,
        anthropic.types.beta.BetaStopReason,
        gemini.FinishReason,
        gemini.BlockedReason,
    ],
)
def test_every_finish_reason_is_classed(kind):
    reasons = {value.lower() for _, values in leaves(kind) for value in values}
    assert reasons
    assert reasons - FINISH_BY_REASON.keys() <= {"finish_reason_unspecified"}  # which is read as no reason


# The fields that are not read, by the end of their path, each with the reason.
UNREAD = {
    "total_tokens": "it matters only beside reasoning tokens",
    "total_token_count": "it is the sum of the others",
    "text_tokens": "text is what the other media leave",
    "prediction_tokens": "they are within the output, at its price",
    "ttl_30m_tokens": "they are within the cache writes, at their price",
    "ephemeral_5m_input_tokens": "likewise",
    "web_fetch_requests": "they are free",
}
USAGES = [
    ("openai-chat", openai.types.CompletionUsage, {"prompt_tokens": 90, "completion_tokens": 90}),
    ("openai-responses", openai.types.responses.ResponseUsage, {"input_tokens": 90, "output_tokens": 90}),
    ("anthropic", anthropic.types.Usage, {"input_tokens": 90, "output_tokens": 90}),
    ("anthropic", anthropic.types.beta.BetaUsage, {"input_tokens": 90, "output_tokens": 90}),
    ("gemini", gemini.GenerateContentResponseUsageMetadata, {"promptTokenCount": 90}),
]
AN_ITEM = {"type": "compaction", "modality": "AUDIO", "tokenCount": 3}


def with_value(document, path, value):
    if not path:
        return value
    if path[0] == 0:
        return [with_value(AN_ITEM, path[1:], value)]
    return document | {path[0]: with_value(document.get(path[0], {}), path[1:], value)}


@pytest.mark.parametrize(("api", "kind", "usage"), USAGES)
def test_every_usage_field_changes_what_is_read_or_is_known_not_to_matter(api, kind, usage):
    def read(path, value):
        spelled = [to_camel(name) if api == "gemini" and name else name for name in path]
        given = with_value(usage, spelled, value)
        return repr(PROVIDERS[api].parse_response({"usage": given, "usageMetadata": given}))

    options = {}
    for path, values in leaves(kind):
        options.setdefault(path, []).extend(
            {int: [0, 7], str: ["one", "other"]}[values] if values in (int, str) else values
        )
    unread = [
        ".".join(map(str, path)) for path, values in options.items() if len({read(path, one) for one in values}) == 1
    ]
    # A credit is in the counts already.
    assert [
        path for path in unread if not path.endswith(tuple(UNREAD)) and not path.startswith("fallback_credit")
    ] == []


def test_the_tiers_are_those_that_pricing_knows_of():
    tiers = {
        value
        for kind in (
            openai.types.responses.Response.model_fields["service_tier"].annotation,
            gemini.GenerateContentResponseUsageMetadata.model_fields["traffic_type"].annotation,
        )
        for _, values in leaves(kind)
        for value in values
    }
    openais = {"auto", "default", "flex", "scale", "priority", "fast", "ultrafast"}
    on_demand = {"ON_DEMAND", "ON_DEMAND_PRIORITY", "ON_DEMAND_FLEX", "ON_DEMAND_OFFPEAK"}
    assert tiers == openais | on_demand | {"TRAFFIC_TYPE_UNSPECIFIED", "PROVISIONED_THROUGHPUT"}
