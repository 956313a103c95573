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
def test_every_finish_reason_is_classified(kind):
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
LIST_ITEM = {"type": "compaction", "modality": "AUDIO", "tokenCount": 3}


def with_value(document, path, value):
    if not path:
        return value
    if path[0] == 0:
        return [with_value(LIST_ITEM, path[1:], value)]
    return document | {path[0]: with_value(document.get(path[0], {}), path[1:], value)}


def sample_values(kind):
    """Map each field's path to the values to try in it."""
    samples = {}
    for path, values in leaves(kind):
        if values is int:
            values = [0, 7]
        elif values is str:
            values = ["one", "other"]
        samples.setdefault(path, []).extend(values)
    return samples


@pytest.mark.parametrize(("api", "kind", "usage"), USAGES)
def test_every_usage_field_is_read_or_known_not_to_matter(api, kind, usage):
    def parse_with(path, value):
        if api == "gemini":
            path = [to_camel(name) if name else name for name in path]
        reported = with_value(usage, path, value)
        return repr(PROVIDERS[api].parse_response({"usage": reported, "usageMetadata": reported}))

    unread = []
    for path, values in sample_values(kind).items():
        results = {parse_with(path, value) for value in values}
        if len(results) == 1:
            unread.append(".".join(map(str, path)))
    unexplained = [path for path in unread if not path.endswith(tuple(UNREAD))]
    # A credit is already reflected in the counts.
    assert [path for path in unexplained if not path.startswith("fallback_credit")] == []


def test_the_sdks_have_no_new_service_tier():
    tiers = {
        value
        for kind in (
            openai.types.responses.Response.model_fields["service_tier"].annotation,
            gemini.GenerateContentResponseUsageMetadata.model_fields["traffic_type"].annotation,
        )
        for _, values in leaves(kind)
        for value in values
    }
    openai_tiers = {"auto", "default", "flex", "scale", "priority", "fast", "ultrafast"}
    on_demand = {"ON_DEMAND", "ON_DEMAND_PRIORITY", "ON_DEMAND_FLEX", "ON_DEMAND_OFFPEAK"}
    assert tiers == openai_tiers | on_demand | {"TRAFFIC_TYPE_UNSPECIFIED", "PROVISIONED_THROUGHPUT"}
