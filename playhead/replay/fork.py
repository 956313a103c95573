"""Turns what a page asks for into a replay by the engine.

The replays that a server has under way.

Where a replay from a step goes live, and the texts that can be changed there.

The upstreams that a page may send a replay to.
"""

import asyncio
import contextlib
import functools
import logging
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

from msgspec import Meta, Struct, field
from msgspec.structs import asdict

from playhead.analysis.formatting import format_call, format_cost, format_count, format_list
from playhead.analysis.reading.steps import final_destination
from playhead.analysis.versions import paragraphs_of
from playhead.config.home import Home
from playhead.formats.recording import Recording
from playhead.journal.writer import JournalWriter
from playhead.replay.engine.budget import LikelyCost, cost_of_all
from playhead.replay.engine.engine import EngineReplay
from playhead.replay.engine.turns import RecordedConversation, RecordedTurn, loops_of
from playhead.replay.mocks import Mock, Mocks, is_subset
from playhead.replay.options import RECORDED, ReplayContext, ReplayOptions
from playhead.replay.run import store_report
from playhead.replay.swap import key_variable, target_named, with_usual_keys
from playhead.schemas.errors import NotFoundError, PlayheadError
from playhead.schemas.exchange import new_id
from playhead.schemas.messages import TextPart
from playhead.schemas.runs import Run, Step, steps_by_id
from playhead.schemas.settings import BUILT_IN_UPSTREAMS, Config
from playhead.wire.providers.base import Prompt, RequestChanges
from playhead.wire.requests import PromptReader
from playhead.wire.translation import edits
from playhead.wire.translation.cache import UnknownHistoryError
from playhead.wire.translation.system_prompt import with_system
from playhead.wire.values import Json


class UpstreamOption(Struct, frozen=True):
    upstream: str
    is_ready: bool
    has_key: bool
    models: list[str]  # names for a replay's `model`; any other is UPSTREAM/MODEL
    advice: str | None  # how to give it a key


def offers_of(
    config: Config, environment: Mapping[str, str], served: Mapping[str, Sequence[str]]
) -> list[UpstreamOption]:
    """`served` has the models that each upstream has answered with. One that seems to serve none is left out."""
    return list(_offers(config, with_usual_keys(config, environment).keys, served))


def _offers(config: Config, keys: Mapping[str, str], served: Mapping[str, Sequence[str]]) -> Iterator[UpstreamOption]:
    for name, upstream in config.upstreams.items():
        models = [f"{name}/{model}" for model in served.get(name, ())]
        models += [label for label, model in config.models.items() if model.upstream == name]
        is_a_provider = upstream.url == BUILT_IN_UPSTREAMS.get(name)
        if not (models or upstream.speaks or is_a_provider or (name in keys and name in BUILT_IN_UPSTREAMS)):
            continue
        # A server that the user has set up, and named no key for, may need none.
        is_open = not (upstream.api_key_env or is_a_provider)
        variable = key_variable(name, config)
        advice = f"set {variable}" if variable else f"name a variable with api_key_env under [upstreams.{name}]"
        yield UpstreamOption(name, name in keys or is_open, name in keys, models, None if name in keys else advice)


_LONGEST_TEXT = 200_000
_FLAG_ERRORS = ("anthropic", "gemini")


class EditableResult(Struct, frozen=True):
    step: str
    n: int
    call: str
    text: str | None  # None if it is too long to edit
    is_error: bool | None  # None if its API has no such flag


class Texts(Struct, frozen=True):
    """A text is None if it is too long to edit."""

    system: str | None
    message: str | None  # the user's latest; also None if there is none
    descriptions: dict[str, str]  # by tool
    results: list[EditableResult]  # those that the model has just been given


@dataclass(frozen=True)
class ForkStart:
    step: Step
    loops: list[RecordedConversation]
    turn: RecordedTurn  # the first to be asked anew, or if the recording ends at a call, the one that made it
    asker: RecordedTurn | None  # whose calls' results can be changed

    @property
    def goes_past_the_end(self) -> bool:
        return self.turn is self.asker

    def texts(self) -> Texts:
        prompt, system = _prompt_of(self.turn), system_of(self.turn)
        parts = (part for one in reversed(prompt.messages) if one.role == "user" for part in reversed(one.parts))
        message = next((part.text for part in parts if isinstance(part, TextPart) and part.text), None)
        tools = (tool for tool in prompt.tools if tool.kind != "built_in" and len(tool.description) <= _LONGEST_TEXT)
        return Texts(_short(system), _short(message), {one.name: one.description for one in tools}, self._results())

    def _results(self) -> list[EditableResult]:
        if not (asker := self.asker):
            return []
        loop = next(loop for loop in self.loops if any(turn is asker for turn in loop.turns))
        told = loop.results_of(next(place for place, turn in enumerate(loop.turns) if turn is asker))
        return [
            EditableResult(
                step.id,
                step.n,
                format_call(call.name, call.arguments),
                _short(result.text if result else ""),
                bool(result and result.is_error) if asker.api in _FLAG_ERRORS else None,
            )
            for (call, result), step in zip(told, asker.tools, strict=False)
        ]


def system_of(turn: RecordedTurn) -> str:
    return "\n\n".join(paragraphs_of(one) for one in _prompt_of(turn).messages if one.role == "system")


def _prompt_of(turn: RecordedTurn) -> Prompt:
    return PromptReader().read(turn.api, turn.exchange.request, turn.cut)


def _short(text: str | None) -> str | None:
    return text if text is not None and len(text) <= _LONGEST_TEXT else None


def opening_at(run: Run, recording: Recording, id: str) -> ForkStart:
    """Raises PlayheadError if no model could be asked from that step on."""
    if not (step := steps_by_id(run.steps).get(id)):
        raise NotFoundError(f"run {run.id} has no step '{id}'.")
    loops = loops_of(recording, run.steps, ReplayOptions(model=RECORDED))
    for loop in loops if step.tool else ():
        for place, turn in enumerate(loop.turns):
            if turn.step.id == step.parent:
                return ForkStart(step, loops, loop.turns[min(place + 1, len(loop.turns) - 1)], turn)
    later = [(turn, loop.turns[at - 1] if at else None) for loop in loops for at, turn in enumerate(loop.turns)]
    # A call that failed is not among the turns, if it was tried again. Its last try stands for it.
    wanted = _last_try(run, step)
    if not (found := [pair for pair in later if pair[0].step.n >= wanted.n]):
        raise PlayheadError(
            f"no model was called at step {step.n} or after it, so there is nothing to ask again. Pick an earlier "
            f"step, or replay the run with its agent: playhead replay {run.id} -- python agent.py"
        )
    return ForkStart(step, loops, *min(found, key=lambda pair: pair[0].step.n))


def _last_try(run: Run, step: Step) -> Step:
    for later in run.steps[step.n :]:
        step = later if later.retry_of == step.id and step.error else step
    return step


log = logging.getLogger(__name__)

_MOST_AT_ONCE = 4
_STOP_SECONDS = 5.0


class _ForkJob:
    def __init__(self, replay: EngineReplay, home: Home, ended: Callable[[str], None]) -> None:
        self.run = new_id()
        self._loop = asyncio.new_event_loop()
        self._task = self._loop.create_task(self._play(replay, home))
        self.thread = threading.Thread(target=self._work, args=(ended,), daemon=True)

    async def _play(self, replay: EngineReplay, home: Home) -> None:
        with JournalWriter(home, replay.config.journal.max_bytes) as journal:
            store_report(journal, (await replay.play_as(self.run, journal)).report, replay.config)

    def _work(self, ended: Callable[[str], None]) -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner, contextlib.suppress(asyncio.CancelledError):
                runner.get_loop().run_until_complete(self._task)
        except Exception:
            log.exception("the replay %s broke off", self.run)
        finally:
            ended(self.run)

    def stop(self) -> None:
        with contextlib.suppress(RuntimeError):  # it has just ended
            self._loop.call_soon_threadsafe(self._task.cancel)
        self.thread.join(_STOP_SECONDS)


class ForkJobs:
    def __init__(self, home: Home) -> None:
        self._home = home
        self._jobs: dict[str, _ForkJob] = {}
        self._originals: dict[str, str] = {}
        self._mutex = threading.Lock()

    def start(self, replay: EngineReplay) -> str:
        """Returns the id of the new run at once."""
        with self._mutex:
            if len(self._jobs) >= _MOST_AT_ONCE:
                raise PlayheadError(f"{_MOST_AT_ONCE} replays are running already. Wait for one to end, or stop one.")
            job = _ForkJob(replay, self._home, self._forget)
            self._jobs[job.run], self._originals[job.run] = job, replay.recorded.id
            job.thread.start()
        return job.run

    def original_of(self, run: str) -> str | None:
        """None unless that replay is still running. Once it is not, all of it is in the journal."""
        return self._originals.get(run)

    def stop(self, run: str) -> None:
        if job := self._jobs.get(run):
            job.stop()

    def stop_all(self) -> None:
        for run in list(self._jobs):
            self.stop(run)

    def _forget(self, run: str) -> None:
        with self._mutex:
            del self._jobs[run], self._originals[run]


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
        went = (final_destination(turn.exchange, turn.step.requested_model)[0] for turn in self._turns())
        _check_ready({named.upstream} if named else set(went), offers)
        self.replay = EngineReplay(recording, plan, surroundings, config, tags, self._edited)

    def cost(self) -> ForkCost:
        cost = cost_of_all(self.replay.likely_calls(self._turns()))
        tokens = f"{cost.input_tokens:,} tokens in and {cost.output_tokens:,} out"
        text = f"At the recorded lengths: {format_count(cost.calls, 'call')}, {tokens}."
        text += f" No price is known for {format_list(cost.unpriced)}." if cost.unpriced else ""
        return ForkCost(**asdict(cost), amount=format_cost(cost.cost_usd), text=text)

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
                nth = 1 + sum(not when or is_subset(when, one.arguments) for one in alike)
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
