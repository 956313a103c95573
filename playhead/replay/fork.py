"""The dashboard's "Replay from here": what the user can change at a step, and the engine's replay that follows.

Earlier steps come from the recording, and neither the agent nor any tool runs. That sets some limits:

- A new system prompt applies where the recorded one was the same, so not in a sub-agent or after an agent transfer.
- A changed result is for that one call. If the run ended at a call, the model goes on from its new result.
- A changed answer is in the history of the user's later turns. It does not reach a chain's next stage.
- A gate, a crash or a score is not checked again.
- The estimate assumes as many turns and tokens as were recorded. The limit on calls holds whatever the model does.
- A text of more than 200,000 characters cannot be edited.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, ClassVar, NamedTuple

from msgspec import Meta, Struct, field
from msgspec.structs import asdict

from playhead.analysis.boilerplate import without_boilerplate
from playhead.analysis.formatting import format_call, format_cost, format_count, format_list
from playhead.analysis.reading.responses import final_destination
from playhead.analysis.versions import join_text_parts
from playhead.formats.recording import Recording
from playhead.replay.comparator import RunComparator
from playhead.replay.engine.costs import CallEstimate, CostEstimate, sum_estimates
from playhead.replay.engine.engine import EngineAgent
from playhead.replay.engine.turns import RecordedConversation, RecordedToolCall, RecordedTurn, find_conversations
from playhead.replay.mocks import Mock, Mocks, is_subset
from playhead.replay.options import RECORDED, LiveFrom, ReplayContext, ReplayOptions, Simulated
from playhead.replay.swap_targets import default_key_variables, key_variable, resolve_target, settings_with_default_keys
from playhead.schemas.errors import NotFoundError, PlayheadError
from playhead.schemas.events import EventData
from playhead.schemas.messages import TextPart
from playhead.schemas.runs import Run
from playhead.schemas.settings import BUILT_IN_UPSTREAMS, Config, Rules
from playhead.schemas.steps import RequestedCall, Step, steps_by_id
from playhead.wire.neutral import Prompt, RequestChanges
from playhead.wire.providers.registry import get_provider
from playhead.wire.requests import PromptReader
from playhead.wire.translation import edits
from playhead.wire.translation.cache import UnknownHistoryError
from playhead.wire.translation.system_prompt import with_system
from playhead.wire.values import Json

FROM_STEP_TAG = "from_step"
"""The tag in which the new run names the step that it was replayed from."""

_MAX_EDITABLE_LENGTH = 200_000
_SPARE_CALLS = 4
_SPARE_CALLS_WITH_SIMULATOR = 20


class NewResult(Struct, frozen=True, forbid_unknown_fields=True):
    """A result to give the model in place of the recorded one."""

    text: str
    """The result's text."""
    is_error: bool = False
    """Whether to flag it as an error, in an API that has such a flag."""


class ForkRequest(Struct, frozen=True):
    """What to change in a replay from a step. Whatever it leaves out stays as it was recorded."""

    KIND: ClassVar[str] = "replay"

    model: Annotated[str, Meta(min_length=1, max_length=300)] = RECORDED
    """The model to call: `UPSTREAM/MODEL`, a name under `[models]`, or `recorded`."""
    system: str | None = None
    """A new system prompt."""
    message: str | None = None
    """A new text for the user's latest message."""
    descriptions: dict[str, str] = field(default_factory=dict)
    """New descriptions, by tool."""
    results: dict[str, NewResult] = field(default_factory=dict)
    """New results, by the id of the tool's step."""
    simulate: tuple[Simulated, ...] = ()
    """What a model makes up where the recording has no answer: the results of `tools`, or the turns of the `user`."""
    simulator: Annotated[str, Meta(min_length=1, max_length=300)] | None = None
    """The model that does so, named as `model` is. If null, it is `model`."""
    max_calls: Annotated[int, Meta(ge=1, le=100_000)] | None = None
    """The most live calls to make, with retries and the simulator's calls. If null, it is twice the estimate and 4
    more, or 20 more with a simulator. A lower `run_steps` under `[limits]` always holds."""

    @property
    def edits_prompt(self) -> bool:
        return self.system is not None or self.message is not None or bool(self.descriptions)

    @property
    def has_edits(self) -> bool:
        return self.edits_prompt or bool(self.results)


class ForkRequested(EventData, frozen=True):
    """An event that keeps a replay's request with its run, so that the next replay can start from the same edits."""

    KIND: ClassVar[str] = "fork"

    request: ForkRequest


class ForkCost(CostEstimate, frozen=True):
    """What a replay from a step would cost, if the model takes as many turns and tokens as were recorded."""

    max_calls: int
    """The most live calls that the replay will make."""
    amount: str
    """The cost as text."""
    text: str
    """What the estimate rests on, in words."""


class EditableResult(Struct, frozen=True):
    """A tool result that the model has just been given."""

    step: str
    """The id of the tool's step."""
    n: int
    """That step's number."""
    call: str
    """The call, as text."""
    text: str | None
    """The result, or null if it is too long to edit."""
    is_error: bool | None
    """Whether it was flagged as an error, or null if its API has no such flag."""


class EditableTexts(Struct, frozen=True):
    """The recorded texts that a replay from a step can change."""

    system: str | None
    """The system prompt, or null if it is too long to edit."""
    message: str | None
    """The user's latest message, or null if there is none or it is too long to edit."""
    descriptions: dict[str, str]
    """The tools' descriptions, by tool."""
    results: list[EditableResult]
    """The results that the model has just been given."""


class UpstreamOption(Struct, frozen=True):
    """An upstream that the dashboard offers for a replay."""

    upstream: str
    """The upstream's name."""
    is_ready: bool
    """Whether a replay can use it: the server has its key, or it may need none."""
    has_key: bool
    """Whether the server has a key for it."""
    models: list[str]
    """Suggestions for the replay's `model`. Any other `UPSTREAM/MODEL` works too."""
    advice: str | None
    """How to give the upstream a key, or null if it already has a key."""


def list_upstream_options(
    config: Config, environment: Mapping[str, str], seen_models: Mapping[str, Sequence[str]]
) -> list[UpstreamOption]:
    """List the upstreams that seem to serve models. `seen_models` has the models that each has answered with."""
    keys = settings_with_default_keys(config, environment).keys
    options = []
    for name, upstream in config.upstreams.items():
        models = [f"{name}/{model}" for model in seen_models.get(name, ())]
        models += [alias for alias, model in config.models.items() if model.upstream == name]
        has_key = name in keys or upstream.aws_profile is not None
        is_provider = upstream.url == BUILT_IN_UPSTREAMS.get(name) and bool(default_key_variables(name))
        is_moved_provider = has_key and name in BUILT_IN_UPSTREAMS
        if not (models or upstream.apis or is_provider or is_moved_provider):
            continue
        # If the user configured a server without naming a key, the server may not need a key.
        may_need_no_key = not upstream.api_key_env and not is_provider
        advice = None if has_key else _advise_on_key(name, config)
        options.append(UpstreamOption(name, has_key or may_need_no_key, has_key, models, advice))
    return options


def _advise_on_key(upstream: str, config: Config) -> str:
    variable = key_variable(upstream, config)
    if variable:
        return f"set {variable}"
    return f"name a variable with api_key_env under [upstreams.{upstream}]"


class _TurnPosition(NamedTuple):
    """A turn, given as its place in its conversation."""

    conversation: RecordedConversation
    offset: int

    @property
    def turn(self) -> RecordedTurn:
        return self.conversation.turns[self.offset]


@dataclass(frozen=True)
class ForkStart:
    """Where a replay from a step goes live."""

    step: Step
    """The step that the user picked."""
    conversations: list[RecordedConversation]
    turn: RecordedTurn
    """The first turn to send again. If the recording ends at a tool call, it is the turn that made that call."""
    calling_turn: _TurnPosition | None
    """The turn that made the tool calls whose results can be changed."""

    @property
    def goes_past_the_end(self) -> bool:
        """Whether the recording ends at a tool call, so that the model would go on from a new result."""
        return self.calling_turn is not None and self.calling_turn.turn is self.turn

    def texts(self) -> EditableTexts:
        prompt = _read_prompt(self.turn)
        own_tools = [tool for tool in prompt.tools if tool.kind != "built_in"]
        return EditableTexts(
            system=_if_editable(_system_text(self.turn)),
            message=_if_editable(_latest_user_text(prompt)),
            descriptions={tool.name: tool.description for tool in own_tools if _is_editable(tool.description)},
            results=self._editable_results(),
        )

    def _editable_results(self) -> list[EditableResult]:
        if not self.calling_turn:
            return []
        conversation, offset = self.calling_turn
        has_error_flag = get_provider(self.calling_turn.turn.api).flags_tool_errors
        return [_to_editable(tool_call, has_error_flag) for tool_call in conversation.tool_calls_at(offset)]

    def all_turns(self) -> list[RecordedTurn]:
        return [position.turn for position in _positions(self.conversations)]


def find_fork_start(run: Run, recording: Recording, step_id: str) -> ForkStart:
    """Find where a replay from a step goes live. Raise PlayheadError if no model was called from that step on."""
    step = steps_by_id(run.steps).get(step_id)
    if not step:
        raise NotFoundError(f"run {run.id} has no step '{step_id}'.")
    comparator = RunComparator(run.steps, (), Rules())
    conversations = find_conversations(recording, run, ReplayOptions(model=RECORDED), comparator.is_answer_tool)
    positions = list(_positions(conversations))

    # From a tool's step, the replay starts with the turn that got its result.
    calling_turn = next((position for position in positions if position.turn.step.id == step.parent), None)
    if step.tool and calling_turn:
        turns = calling_turn.conversation.turns
        return ForkStart(step, conversations, turns[min(calling_turn.offset + 1, len(turns) - 1)], calling_turn)

    first_number = _last_attempt(run, step).n
    later = [position for position in positions if position.turn.step.n >= first_number]
    if not later:
        raise PlayheadError(
            f"no model was called at step {step.n} or after it, so there is nothing to ask again. Pick an earlier "
            f"step, or replay the run with its agent: playhead replay {run.id} -- python agent.py"
        )
    start = min(later, key=lambda position: position.turn.step.n)
    previous = _TurnPosition(start.conversation, start.offset - 1) if start.offset else None
    return ForkStart(step, conversations, start.turn, previous)


def _positions(conversations: Sequence[RecordedConversation]) -> Iterator[_TurnPosition]:
    for conversation in conversations:
        for offset in range(len(conversation.turns)):
            yield _TurnPosition(conversation, offset)


def _last_attempt(run: Run, step: Step) -> Step:
    """Follow a failed call's retries. Only the last attempt is among the turns."""
    for later in run.steps[step.n :]:
        if step.error and later.retry_of == step.id:
            step = later
    return step


def _read_prompt(turn: RecordedTurn) -> Prompt:
    return PromptReader().read(turn.api, turn.exchange.request, turn.body)


def _system_text(turn: RecordedTurn) -> str:
    return "\n\n".join(join_text_parts(message) for message in _read_prompt(turn).messages if message.role == "system")


def _latest_user_text(prompt: Prompt) -> str | None:
    for message in reversed(prompt.messages):
        texts = [part.text for part in message.parts if isinstance(part, TextPart) and without_boilerplate(part.text)]
        if message.role == "user" and texts:
            return texts[-1]
    return None


def _to_editable(tool_call: RecordedToolCall, has_error_flag: bool) -> EditableResult:
    call, step, result = tool_call
    is_error = result is not None and result.is_error
    return EditableResult(
        step=step.id,
        n=step.n,
        call=format_call(call.name, call.arguments),
        text=_if_editable(result.text if result else ""),
        is_error=bool(is_error) if has_error_flag else None,
    )


def _is_editable(text: str) -> bool:
    return len(text) <= _MAX_EDITABLE_LENGTH


def _if_editable(text: str | None) -> str | None:
    return text if text is not None and _is_editable(text) else None


class Fork:
    """A replay from a step, ready to start. The constructor raises PlayheadError for an invalid request."""

    def __init__(
        self,
        recording: Recording,
        start: ForkStart,
        request: ForkRequest,
        context: ReplayContext,
        config: Config,
        upstream_options: Sequence[UpstreamOption],
    ) -> None:
        self._start = start
        self._request = request
        self._texts = start.texts()
        check_model(request.model, config)
        check_model(request.simulator or RECORDED, config)
        _check_edits(request, self._texts)
        check_upstreams(self._upstreams_needed(config), upstream_options)

        live_from: LiveFrom = start.turn.step.n
        can_simulate = "tools" in request.simulate and start.turn.has_unanswered_call
        if start.goes_past_the_end and (request.results or can_simulate):
            live_from = "miss"
        options = ReplayOptions(
            model=request.model,
            live_from=live_from,
            mocks=Mocks(tuple(self._build_mocks())),
            simulate=request.simulate,
            simulator=request.simulator,
        )
        options.check()
        tags = {FROM_STEP_TAG: str(start.step.n)}
        self.agent = EngineAgent(recording, options, context, config, tags, edit=self._apply_edits)

    def cost(self) -> ForkCost:
        estimate = sum_estimates(self._likely_calls)
        text = (
            f"At the recorded lengths: {format_count(estimate.calls, 'call')}, "
            f"{estimate.input_tokens:,} tokens in and {estimate.output_tokens:,} out."
        )
        if self._request.simulate:
            text += " That includes the simulator, as if it had to answer at every step."
        if estimate.unpriced:
            text += f" No price is known for {format_list(estimate.unpriced)}."
        text += f" {self._describe_bound()}"
        return ForkCost(**asdict(estimate), max_calls=self.max_calls, amount=format_cost(estimate.cost_usd), text=text)

    @functools.cached_property
    def _likely_calls(self) -> list[CallEstimate]:
        return self.agent.estimate_calls(self._live_turns())

    @property
    def max_calls(self) -> int:
        """The most live calls that the replay may make."""
        spare_calls = _SPARE_CALLS_WITH_SIMULATOR if self._request.simulate else _SPARE_CALLS
        wanted = self._request.max_calls or 2 * len(self._likely_calls) + spare_calls
        return min(wanted, self.agent.config.limits.run_steps or wanted)

    def _describe_bound(self) -> str:
        text = f"It stops after {format_count(self.max_calls, 'call')} at most"
        if self.max_calls == self.agent.config.limits.run_steps:
            text += " (run_steps)"
        costs = [call.cost_usd for call in self._likely_calls if call.cost_usd is not None]
        if len(costs) == len(self._likely_calls):
            most = self.max_calls * max(costs, default=0)
            text += f", which would cost {format_cost(most)} at the longest recorded length"
        return f"{text}."

    def _live_turns(self) -> list[RecordedTurn]:
        first = self._start.turn
        if self._start.goes_past_the_end:
            return [first]
        return [turn for turn in self._start.all_turns() if turn.step.n >= first.step.n]

    def _upstreams_needed(self, config: Config) -> set[str]:
        simulator = resolve_target(self._request.simulator, config)
        upstreams = {simulator.upstream} if simulator else set()
        target = resolve_target(self._request.model, config)
        if target:
            return upstreams | {target.upstream}
        return upstreams | {
            final_destination(turn.exchange, turn.step.requested_model)[0] for turn in self._live_turns()
        }

    def _build_mocks(self) -> Iterator[Mock]:
        """Yield a mock for each new result."""
        earlier_calls: list[RequestedCall] = []
        for turn in self._start.all_turns():
            for call, step in zip(turn.step.tool_calls, turn.tool_steps, strict=False):
                if step.id in self._request.results:
                    yield _mock_one_call(call, self._request.results[step.id], earlier_calls)
                earlier_calls.append(call)

    def _apply_edits(self, turn: RecordedTurn, body: Json) -> Json:
        request = self._request
        if request.system is not None and self._has_shown_prompt(turn):
            body = with_system(turn.api, body, request.system, covers_later_messages=True)
        body = edits.with_descriptions(body, request.descriptions)
        if request.message is not None and self._texts.message and turn.step.id in self._following_step_ids:
            body = edits.replace_user_text(
                turn.api, body, self._texts.message, request.message, self._message_occurrence
            )
        return body

    def _has_shown_prompt(self, turn: RecordedTurn) -> bool:
        """Return whether a turn has the system prompt that the user saw. An empty system prompt matches only the first
        live turn and the turns that follow from it.
        """
        shown = _system_text(self._start.turn)
        if _system_text(turn) != shown:
            return False
        return bool(shown) or turn.step.id in self._following_step_ids

    @functools.cached_property
    def _following_step_ids(self) -> set[str]:
        """The first live turn, and the steps that follow from it."""
        ids = {self._start.turn.step.id}
        for step in self.agent.recorded.steps:
            if step.parent in ids or step.retry_of in ids:
                ids.add(step.id)
        return ids

    @functools.cached_property
    def _message_occurrence(self) -> int:
        """Which occurrence of its text the edited message is, since the user may have written the same before."""
        turn = self._start.turn
        try:
            return edits.count_user_text(turn.api, turn.full_body(RequestChanges()), self._texts.message or "")
        except UnknownHistoryError:
            return 0


def _mock_one_call(call: RequestedCall, result: NewResult, earlier_calls: Sequence[RequestedCall]) -> Mock:
    """Build a mock that answers only this call, and not an identical call before or after it."""
    when = call.arguments if isinstance(call.arguments, dict) else {}
    same_tool = [earlier for earlier in earlier_calls if earlier.name == call.name]
    nth = 1 + len([earlier for earlier in same_tool if not when or is_subset(when, earlier.arguments)])
    if result.is_error:
        return Mock(tool=call.name, when=when, nth=nth, error=result.text)
    return Mock(tool=call.name, when=when, nth=nth, result=result.text)


def check_model(model: str, config: Config) -> None:
    """Raise PlayheadError unless a form names a model on a known upstream."""
    upstream, _, name = model.partition("/")
    if model == RECORDED or model in config.models or (name and upstream in config.upstreams):
        return
    raise PlayheadError(
        f"'{model}' names no model. Give UPSTREAM/MODEL with a known upstream, or a name under [models]."
    )


def _check_edits(request: ForkRequest, texts: EditableTexts) -> None:
    if request.message is not None:
        if texts.message is None:
            raise PlayheadError("this step has no user message that can be changed.")
        if not request.message.strip():
            raise PlayheadError("the user's message is empty, which providers refuse. Write one.")
    for name in request.descriptions:
        if name not in texts.descriptions:
            raise PlayheadError(f"the model is offered no tool '{name[:100]}' at this step.")
    editable_ids = {result.step for result in texts.results}
    for step_id in request.results:
        if step_id not in editable_ids:
            raise PlayheadError(f"step '{step_id[:100]}' is not a tool call whose result the model gets at this step.")


def check_upstreams(names: set[str], options: Sequence[UpstreamOption]) -> None:
    """Raise PlayheadError unless the server can call models on each of these upstreams."""
    options_by_name = {option.upstream: option for option in options}
    for name in sorted(names):
        option = options_by_name.get(name)
        if not option:
            raise PlayheadError(
                f"'{name}' is not an upstream for models here. Pick another model, "
                f"or give it a url and an api under [upstreams.{name}] in playhead.toml."
            )
        if not option.is_ready:
            raise PlayheadError(
                f"the server has no key for {name}. Pick another model, or {option.advice} "
                "and restart `playhead serve`."
            )
