"""Reads Gemini's Interactions API, in which a request's input and a response's output are lists of typed steps."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, ClassVar

from msgspec.structs import replace

from playhead.schemas import jsontext
from playhead.schemas.exchange import Fault, Request
from playhead.schemas.messages import MediaPart, Message, Part, Role, TextPart, ThinkingPart, Tool, ToolCallPart
from playhead.schemas.steps import Usage
from playhead.wire import options
from playhead.wire.deltas import CallDelta, Delta, DeltaReader
from playhead.wire.errors import parse_error
from playhead.wire.neutral import Billing, Finish, ModelResponse, Prompt, build_terms, build_units, merge_usage
from playhead.wire.paths import version_prefix
from playhead.wire.providers.base import ItemParser, Provider
from playhead.wire.providers.gemini_interactions_translation import GeminiInteractionsTranslation
from playhead.wire.providers.openai_common import parse_tool
from playhead.wire.values import (
    Json,
    as_dict,
    as_dicts,
    as_str,
    build_other_part,
    build_tool_result,
    first_count,
    optional_str,
    parse_arguments,
    sum_known,
    to_text,
    without_keys,
    wrap_in_list,
)

_ROLES: dict[str, Role] = {"user_input": "user", "system_input": "system", "model_output": "assistant"}
_INPUT_STEPS = ("user_input", "system_input")
_MEDIA_BLOCKS = ("image", "audio", "video", "document")
_CONTENT_BLOCKS = ("text", *_MEDIA_BLOCKS)
_PRICED_MODALITIES = {"audio": ("audio",), "image": ("image", "document"), "video": ("video",)}
_TERMINAL_EVENT = "interaction.completed"


def _parse_system(value: Any) -> list[Message]:
    if not as_str(value):
        return []
    return [Message("system", (TextPart(value),))]


def _parse_step(value: Any) -> list[Message]:
    """Parse one step. In a request, a text or a block of content may stand for a step of the user's."""
    if not value:
        return []
    step = as_dict(value)
    kind = as_str(step.get("type"))
    if not step or kind in _CONTENT_BLOCKS:
        return [Message("user", _parse_content(value))]
    if kind in _ROLES:
        return [Message(_ROLES[kind], _parse_content(step.get("content")))]
    if kind == "function_result":
        parts = _parse_result(step.get("result"))
        result = build_tool_result(step.get("call_id"), parts, step.get("name"), step.get("is_error") is True)
        return [Message("tool", (result,))]
    return [Message("assistant", (_parse_model_step(kind, step),))]


def _parse_model_step(kind: str, step: Json) -> Part:
    if kind == "thought":
        summary = Message("assistant", _parse_content(step.get("summary")))
        return ThinkingPart(summary.text, optional_str(step.get("signature")))
    if kind == "function_call":
        arguments = parse_arguments(step.get("arguments"))
        return ToolCallPart(optional_str(step.get("id")), as_str(step.get("name")), arguments)
    return build_other_part(step)


def _parse_content(content: Any) -> tuple[Part, ...]:
    return tuple(_parse_block(block) for block in wrap_in_list(content) if block)


def _parse_block(value: Any) -> Part:
    if isinstance(value, str):
        return TextPart(value)
    block = as_dict(value)
    kind = as_str(block.get("type"))
    if kind == "text":
        return TextPart(as_str(block.get("text")))
    if kind in _MEDIA_BLOCKS:
        media_type = as_str(block.get("mime_type")) or kind
        return MediaPart(media_type, optional_str(block.get("uri")), optional_str(block.get("data")))
    return build_other_part(value)


def _parse_result(result: Any) -> tuple[Part, ...]:
    """Parse a function's result, which is a list of content blocks or else any value."""
    if any(block.get("type") in _CONTENT_BLOCKS for block in as_dicts(result)):
        return _parse_content(result)
    return (TextPart(to_text(result)),)


class InteractionDeltaReader(DeltaReader):
    """Reads the output of the steps as it arrives."""

    def __init__(self) -> None:
        self._opening_arguments: dict[int | None, Any] = {}  # of each open call, until a delta replaces them

    def read(self, event: Json) -> Iterator[Delta]:
        index = first_count(event.get("index"))
        step = as_dict(event.get("step"))
        delta = as_dict(event.get("delta"))
        if step.get("type") == "function_call":
            self._opening_arguments[index] = step.get("arguments") or None
            yield CallDelta(index, optional_str(step.get("id")), as_str(step.get("name")))
        elif delta.get("type") == "arguments_delta" and index in self._opening_arguments:
            self._opening_arguments[index] = None
            yield CallDelta(index, arguments=as_str(delta.get("arguments")))
        elif _event_type(event) == "step.stop" and index in self._opening_arguments:
            yield CallDelta(index, arguments=to_text(self._opening_arguments.pop(index)), is_last=True)
        else:
            yield from _parse_prose(event)


class GeminiInteractionsProvider(Provider):
    """Gemini's Interactions API, for a model or for one of Google's agents."""

    name = "gemini-interactions"
    upstream = "gemini"
    path_suffixes = ("/interactions",)
    key_header = "x-goog-api-key"
    protocol_headers = ("api-revision",)
    prompt_fields: ClassVar[dict[str, ItemParser]] = {
        "system_instruction": _parse_system,
        "input": _parse_step,
        "tools": parse_tool,
    }
    option_fields = options.PROMPT_OPTION_FIELDS | {"agent", "previous_interaction_id"}
    flags_tool_errors = True
    credential_marker = b"{"  # Many of its tools and options can hold a credential.
    output_field = "steps"
    terminal_pattern = re.compile(rb'"interaction\.completed"')
    delta_reader_class = InteractionDeltaReader
    price_list_id = "google"
    otel_operation = "generate_content"
    keeps_history = True
    stores_every_response = True
    continuation_field = "previous_interaction_id"
    translation_class = GeminiInteractionsTranslation

    def matches(self, request: Request, path: str) -> bool:
        """Check the body too, since other services have this path."""
        if not path.endswith(self.path_suffixes):
            return False
        return options.may_have_fields(request.body, "model") or options.may_have_fields(request.body, "agent", "input")

    def build_endpoint(self, base_path: str, original: str, model: str) -> str:
        if re.search(r"/v\d\w*(?:/|$)", base_path):
            return self.path_suffixes[0]
        version = version_prefix(original)
        if not version or "/projects/" in original:  # Vertex AI numbers its versions differently.
            version = "/v1beta"
        return version + self.path_suffixes[0]

    def build_prompt(
        self, request: Request, fields: Json, messages: tuple[Message, ...], tools: tuple[Tool, ...]
    ) -> Prompt:
        prompt = super().build_prompt(request, fields, messages, tools)
        agent = optional_str(fields.get("agent"))
        mode, allowed = options.interaction_tool_choice(fields)
        return replace(
            prompt,
            model=prompt.model or agent,
            continues=self.find_history_id(fields),
            needs_a_tool=mode == "any",
            forces_a_tool=mode == "any" and len(allowed or tools) == 1,
            hidden_tools=prompt.hidden_tools or agent is not None,
        )

    def parse_response(self, document: Json) -> ModelResponse:
        model = optional_str(document.get("model")) or optional_str(document.get("agent"))
        steps = _find_output_steps(as_dicts(document.get("steps")))
        response = ModelResponse(
            id=optional_str(document.get("id")),
            model=model,
            message=_parse_output(steps),
            finish_reason=optional_str(document.get("status")),
            usage=_parse_usage(as_dict(document.get("usage"))),
            billing=_parse_billing(document, model or ""),
            error=_find_error(document, steps),
        )
        return replace(response, in_background=response.finish is Finish.PENDING)

    def parse_stream(self, events: list[Json]) -> ModelResponse:
        document: Json = {}
        usage: Json = {}
        for event in events:
            document |= as_dict(event.get("interaction"))
            document |= {name: event[name] for name in ("status", "error") if event.get(name)}
            usage = merge_usage(usage, _find_usage(event))
        steps = _assemble_steps(events) or document.get("steps")
        response = self.parse_response(document | {"steps": steps, "usage": usage})
        is_complete = any(_event_type(event) == _TERMINAL_EVENT for event in reversed(events))
        return replace(response, complete=is_complete, in_background=is_complete and response.in_background)

    def has_output(self, event: Json) -> bool:
        return as_dict(event.get("step")).get("type") == "function_call" or bool(_parse_prose(event))

    def find_history_id(self, body: Json) -> str | None:
        return optional_str(body.get("previous_interaction_id"))

    def describe_unrecorded_context(self, body: Json) -> str | None:
        if body.get("agent"):
            return "it calls one of Google's agents, whose prompt and tools are not in the recording"
        if options.find_cached_content(body):
            return "its cached_content is held by Gemini, and is not in the recording"
        if body.get("continuation_token"):
            return "its continuation_token resumes an answer that only Gemini can finish"
        return None

    def build_error(self, status: int, code: str, message: str) -> Json:
        return {"error": {"code": code, "message": message}}

    def error_event(self, error_body: bytes) -> bytes:
        event = jsontext.loads(error_body) | {"event_type": "error"}
        return b"event: error\n" + super().error_event(jsontext.dumps(event))


def _find_output_steps(steps: list[Json]) -> list[Json]:
    """Leave out the input, which a fetched interaction lists before its output."""
    start = 0
    call_ids = set()
    for position, step in enumerate(steps):
        kind = step.get("type")
        if kind == "function_call":
            call_ids.add(as_str(step.get("id")))
        is_clients_result = kind == "function_result" and as_str(step.get("call_id")) not in call_ids
        if kind in _INPUT_STEPS or is_clients_result:
            start = position + 1
    return steps[start:]


def _parse_output(steps: list[Json]) -> Message:
    """Join a response's steps into one message. A call whose result is in the same response was run by Google."""
    hosted_ids = {as_str(step.get("call_id")) for step in steps} - {""}
    parts: list[Part] = []
    for step in steps:
        if as_str(step.get("call_id") or step.get("id")) in hosted_ids:
            parts.append(build_other_part(step))
            continue
        for message in _parse_step(step):
            parts += message.parts
    return Message("assistant", tuple(parts))


def _find_error(document: Json, steps: list[Json]) -> Fault | None:
    """Return a response's error. Its `errors` are only diagnostics unless it has failed."""
    holders = [document, *(step for step in steps if step.get("type") == "model_output")]
    if document.get("status") == "failed":
        holders += [{"error": error} for error in as_dicts(document.get("errors"))]
        holders.append({"error": "the interaction failed"})
    return next(filter(None, map(parse_error, holders)), None)


def _parse_usage(reported: Json) -> Usage:
    """Parse a usage. Gemini reports thinking tokens separately, and Playhead adds them to the output tokens."""
    thinking_tokens = first_count(reported.get("total_thought_tokens"))
    tool_tokens = first_count(reported.get("total_tool_use_tokens"))
    return Usage(
        input_tokens=sum_known(first_count(reported.get("total_input_tokens")), tool_tokens),
        output_tokens=sum_known(first_count(reported.get("total_output_tokens")), thinking_tokens),
        cached_tokens=first_count(reported.get("total_cached_tokens")),
        reasoning_tokens=thinking_tokens,
    )


def _parse_billing(document: Json, model: str) -> Billing:
    usage = as_dict(document.get("usage"))
    counts: dict[str, int | None] = {}
    for modality in _PRICED_MODALITIES:
        counts[f"input_{modality}_tokens"] = _count_tokens(usage, modality, "input", "tool_use")
        counts[f"cache_{modality}_read_tokens"] = _count_tokens(usage, modality, "cached")
        counts[f"output_{modality}_tokens"] = _count_tokens(usage, modality, "output")

    unpriced = []
    for grounding in as_dicts(usage.get("grounding_tool_count")):
        count = first_count(grounding.get("count")) or 0
        if grounding.get("type") == "google_search":
            is_billed_once = re.search(r"gemini-[12]\.", model)
            counts["web_searches"] = min(count, 1) if is_billed_once else count
        elif count:
            unpriced.append(f"grounding with {as_str(grounding.get('type'))[:50]}")
    if document.get("agent"):
        unpriced.append("the agent's own tools")

    terms = build_terms(service_tier=optional_str(document.get("service_tier")))
    return Billing(build_units(**counts), terms, unpriced=tuple(unpriced))


def _count_tokens(usage: Json, modality: str, *kinds: str) -> int | None:
    counts = []
    for kind in kinds:
        for detail in as_dicts(usage.get(f"{kind}_tokens_by_modality")):
            if detail.get("modality") in _PRICED_MODALITIES[modality]:
                counts.append(first_count(detail.get("tokens")))
    return sum_known(*counts)


# Streams


def _event_type(event: Json) -> str:
    return as_str(event.get("event_type") or event.get("type"))


def _find_usage(event: Json) -> Json:
    """Return the usage so far, which each type of event keeps in another place."""
    in_interaction = as_dict(event.get("interaction")).get("usage")
    in_metadata = as_dict(event.get("metadata")).get("total_usage")
    return as_dict(in_interaction or event.get("usage") or in_metadata)


def _parse_prose(event: Json) -> list[TextPart | ThinkingPart]:
    """Return the text and the thinking that an event adds. A step may start with some of either."""
    step = as_dict(event.get("step"))
    delta = as_dict(event.get("delta"))
    if delta:
        step = _apply_deltas({}, [delta])
    parts: tuple[Part, ...] = ()
    if step.get("type") in ("thought", "model_output"):
        parts = _parse_step(step)[0].parts
    return [part for part in parts if isinstance(part, TextPart | ThinkingPart) and part.text]


def _assemble_steps(events: list[Json]) -> list[Json]:
    """Build the steps from the events that start and fill them."""
    started: dict[int, Json] = {}
    deltas: defaultdict[int, list[Json]] = defaultdict(list)
    for event in events:
        index = first_count(event.get("index")) or 0
        if step := as_dict(event.get("step")):
            started[index] = step
        elif delta := as_dict(event.get("delta")):
            deltas[index].append(delta)
    return [_apply_deltas(started.get(index, {}), deltas[index]) for index in sorted(started.keys() | deltas.keys())]


def _apply_deltas(start: Json, deltas: list[Json]) -> Json:
    """Fill in a step. If its start is missing, as in a resumed stream, the deltas give its type."""
    step = dict(start)
    content = as_dicts(start.get("content"))
    summary = as_dicts(start.get("summary"))
    arguments = []
    for delta in deltas:
        kind = as_str(delta.get("type"))
        if kind in _CONTENT_BLOCKS:
            step.setdefault("type", "model_output")
            content.append(delta)
        elif kind == "thought_summary":
            step.setdefault("type", "thought")
            summary.append(as_dict(delta.get("content")))
        elif kind == "arguments_delta":
            arguments.append(as_str(delta.get("arguments")))
        else:  # This is a signature, or the details of a tool that Google runs.
            step.setdefault("type", kind)
            step |= without_keys(delta, "type")

    if content:
        step["content"] = _join_text_blocks(content)
    if summary:
        step["summary"] = summary
    if arguments:
        step["arguments"] = "".join(arguments)
    return step


def _join_text_blocks(blocks: list[Json]) -> list[Json]:
    text = "".join(as_str(block.get("text")) for block in blocks)
    media = [block for block in blocks if block.get("type") != "text"]
    if not text:
        return media
    return [{"type": "text", "text": text}, *media]
