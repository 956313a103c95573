"""Turns what a page asks for into a replay by the engine."""

import functools
from collections.abc import Iterator, Sequence
from typing import Annotated, ClassVar, Literal

from msgspec import Meta, Struct, field
from msgspec.structs import asdict

from playhead.analysis.reading.ways import destination
from playhead.analysis.wording import counted, dollars, listed
from playhead.replay.engine.costs import LikelyCost, cost_of_all
from playhead.replay.engine.engine import EngineReplay
from playhead.replay.engine.loops import RecordedTurn
from playhead.replay.from_here.offers import UpstreamOption
from playhead.replay.from_here.opening import ForkStart, Texts, system_of
from playhead.replay.live.models import target_named
from playhead.replay.mocks.book import is_within
from playhead.replay.mocks.file import Mock, Mocks
from playhead.replay.plan import RECORDED, ReplayContext, ReplayOptions
from playhead.schemas.config import Config
from playhead.schemas.errors import PlayheadError
from playhead.schemas.recording import Recording
from playhead.wire.translation import edits
from playhead.wire.translation.ask import RequestChanges
from playhead.wire.translation.kept import UnknownHistoryError
from playhead.wire.translation.system_prompt import with_system
from playhead.wire.values import Json

FROM_STEP_TAG = "from_step"


class NewResult(Struct, frozen=True, forbid_unknown_fields=True):
    text: str
    is_error: bool = False


class ForkRequest(Struct, frozen=True):
    """All that a request can say of a replay. What it leaves out stays as it was recorded."""

    KIND: ClassVar[str] = "replay"

    model: Annotated[str, Meta(min_length=1, max_length=300)] = RECORDED
    system: str | None = None
    message: str | None = None
    descriptions: dict[str, str] = field(default_factory=dict)  # by tool
    results: dict[str, NewResult] = field(default_factory=dict)  # by step


class ForkCost(LikelyCost, frozen=True):
    """If the model takes as many turns and tokens as were recorded."""

    amount: str  # the cost in words
    text: str  # what it rests on


class Fork:
    """Nothing has been sent yet. Raises PlayheadError."""

    def __init__(
        self,
        recording: Recording,
        opening: ForkStart,
        wish: ForkRequest,
        surroundings: ReplayContext,
        config: Config,
        offers: Sequence[UpstreamOption],
    ) -> None:
        self._opening, self._wish, self._texts = opening, wish, opening.texts()
        for problem in _problems(wish, self._texts, config):
            raise PlayheadError(problem)
        live_from: int | Literal["miss"] = "miss" if opening.goes_past_the_end and wish.results else opening.turn.step.n
        plan = ReplayOptions(model=wish.model, live_from=live_from, mocks=Mocks(tuple(self._mocks())))
        tags = {FROM_STEP_TAG: str(opening.step.n)}
        named = target_named(wish.model, config)
        went = (destination(turn.exchange, turn.step.requested_model)[0] for turn in self._turns())
        _check_ready({named.upstream} if named else set(went), offers)
        self.replay = EngineReplay(recording, plan, surroundings, config, tags, self._edited)

    def cost(self) -> ForkCost:
        cost = cost_of_all(self.replay.likely_calls(self._turns()))
        tokens = f"{cost.input_tokens:,} tokens in and {cost.output_tokens:,} out"
        text = f"At the recorded lengths: {counted(cost.calls, 'call')}, {tokens}."
        text += f" No price is known for {listed(cost.unpriced)}." if cost.unpriced else ""
        return ForkCost(**asdict(cost), amount=dollars(cost.cost_usd), text=text)

    def _turns(self) -> list[RecordedTurn]:
        first = self._opening.turn
        if self._opening.goes_past_the_end:
            return [first]
        return [turn for loop in self._opening.loops for turn in loop.turns if turn.step.n >= first.step.n]

    def _mocks(self) -> Iterator[Mock]:
        """Each is for that one call, and not for an equal one before or after it."""
        turns = (turn for loop in self._opening.loops for turn in loop.turns)
        calls = [pair for turn in turns for pair in zip(turn.step.tool_calls, turn.tools, strict=False)]
        for place, (call, step) in enumerate(calls):
            if new := self._wish.results.get(step.id):
                when = call.arguments if isinstance(call.arguments, dict) else {}
                alike = (one for one, _ in calls[:place] if one.name == call.name)
                nth = 1 + sum(not when or is_within(when, one.arguments) for one in alike)
                result, error = (None, new.text) if new.is_error else (new.text, None)
                yield Mock(tool=call.name, when=when, nth=nth, result=result, error=error)

    def _edited(self, turn: RecordedTurn, body: Json) -> Json:
        """A prompt is changed where it is the one that was shown, and so not in a sub-agent or after a handoff."""
        wish = self._wish
        if wish.system is not None and self._has_the_shown_prompt(turn):
            body = with_system(turn.api, body, wish.system, covers_later_messages=True)
        body = edits.with_descriptions(body, wish.descriptions)
        if wish.message is not None and self._texts.message and turn.step.id in self._conversation:
            body = edits.with_message(turn.api, body, self._texts.message, wish.message, self._place_of_the_message)
        return body

    def _has_the_shown_prompt(self, turn: RecordedTurn) -> bool:
        shown = system_of(self._opening.turn)
        return system_of(turn) == shown and bool(shown or turn.step.id in self._conversation)

    @functools.cached_property
    def _conversation(self) -> set[str | None]:
        ids: set[str | None] = {self._opening.turn.step.id}
        for step in self.replay.recorded.steps:
            ids |= {step.id} if step.parent in ids or step.retry_of in ids else set()
        return ids

    @functools.cached_property
    def _place_of_the_message(self) -> int:
        turn = self._opening.turn
        try:
            return edits.times_said(turn.api, turn.body(RequestChanges()), self._texts.message or "")
        except UnknownHistoryError:
            return 0


def _problems(wish: ForkRequest, texts: Texts, config: Config) -> Iterator[str]:
    upstream, _, model = wish.model.partition("/")
    if wish.model != RECORDED and wish.model not in config.models and not (model and upstream in config.upstreams):
        yield f"'{wish.model}' names no model. Give UPSTREAM/MODEL with a known upstream, or a name under [models]."
    if wish.message is not None and texts.message is None:
        yield "this step has no message of the user's that can be changed."
    if wish.message is not None and not wish.message.strip():
        yield "the user's message is empty, which providers refuse. Write one."
    for name in wish.descriptions.keys() - texts.descriptions.keys():
        yield f"the model is offered no tool '{name[:100]}' at this step."
    for id in wish.results.keys() - {result.step for result in texts.results}:
        yield f"step '{id[:100]}' is not a tool call whose result the model is given at this step."


def _check_ready(upstreams: set[str], offers: Sequence[UpstreamOption]) -> None:
    by_name = {offer.upstream: offer for offer in offers}
    for name in sorted(upstreams):
        if not (offer := by_name.get(name)):
            raise PlayheadError(
                f"'{name}' is not an upstream for models here. Pick another model, "
                f"or give it a url and an api under [upstreams.{name}] in playhead.toml."
            )
        if not offer.is_ready:
            raise PlayheadError(
                f"the server has no key for {name}. Pick another model, or {offer.advice} and restart `playhead serve`."
            )
