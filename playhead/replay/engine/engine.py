"""A whole replay with no agent, from its checks to its report."""

import asyncio
import contextlib
import functools
from collections.abc import Callable, Mapping

from msgspec.structs import replace

from playhead.analysis.formatting import format_count
from playhead.formats.recording import Recording
from playhead.journal.entries import Sink
from playhead.journal.environment import secrets_in_environment
from playhead.journal.redaction import Redactor
from playhead.journal.scrub import Scrubber
from playhead.proxy.admission import LocalServer
from playhead.proxy.transports.base import ResponderTransport, Transport
from playhead.proxy.transports.upstream import UpstreamTransport
from playhead.replay.comparator import RunComparator, is_turn
from playhead.replay.diff import TurnRange
from playhead.replay.engine.budget import BudgetGuard, CostBudget, LikelyCall, likely_call
from playhead.replay.engine.client import EngineClient
from playhead.replay.engine.driver import Driver
from playhead.replay.engine.turns import InconclusiveError, RecordedTurn, TemporaryError, loops_of
from playhead.replay.matching.normal_form import compile_ignores
from playhead.replay.mocks import MockRegistry
from playhead.replay.options import ReplayContext, ReplayOptions
from playhead.replay.recordings import (
    apply_redaction,
    check_live_from,
    check_selection,
    read_ended_run,
    read_run_as_paid,
    with_recorded_rules,
)
from playhead.replay.report import ReplayReport, ReplayResult
from playhead.replay.swap import (
    ModelSwap,
    ResponseObserver,
    Rewriter,
    SwapTarget,
    recorded_target,
    target_named,
    with_usual_keys,
)
from playhead.replay.verdict import figures_of, with_agreement
from playhead.schemas.apis import converses
from playhead.schemas.errors import PlayheadError
from playhead.schemas.events import Started
from playhead.schemas.exchange import new_id
from playhead.schemas.messages import Message
from playhead.schemas.settings import Config, Rules
from playhead.session.environment import Redirection
from playhead.session.session import RunSession
from playhead.wire.providers.base import RequestChanges
from playhead.wire.translation.cache import HistoryCache, UnknownHistoryError
from playhead.wire.values import Json

_APART = (
    "the run has {}, and each was judged on its recorded input: a change in one did not reach the next. "
    "A user's next message starts another. Replay it with the agent's command to see a change carry on"
)


def live_config(surroundings: ReplayContext) -> Config:
    return surroundings.config(Redirection.of(surroundings.environment).urls)


class EngineReplay:
    """Raises PlayheadError for what cannot start. `tags` are for the new run, and `edit` changes live requests."""

    def __init__(
        self,
        recording: Recording,
        plan: ReplayOptions,
        surroundings: ReplayContext,
        config: Config,
        tags: Mapping[str, str] | None = None,
        edit: Callable[[RecordedTurn, Json], Json] | None = None,
    ) -> None:
        self.warnings: list[str] = []
        self.config = config = with_recorded_rules(config, recording)
        self.recorded = read_run_as_paid(recording, config)
        redacted = apply_redaction(recording, config.redact)
        # As the replay's own record will have it, or what [redact] removes from that would count as a difference.
        self.judged = self.recorded if redacted is recording else read_run_as_paid(redacted, config)
        self._loops = loops_of(recording, self.recorded.steps, plan)
        self._plan = plan
        self._surroundings = surroundings
        self._edit = edit
        self._tags = dict(tags or {})
        self._inherited_tags = started.route_tags if (started := Started.among(recording.events)) else {}
        self._settings = with_usual_keys(config, surroundings.environment)
        self._named = target_named(plan.model, config)
        self._yardstick = RunComparator(self.recorded.steps, compile_ignores(plan.ignore), config.rules or Rules())
        check_live_from(plan.live_from, len(self.recorded.steps))
        check_selection(plan, self.recorded.steps)
        self._check()

    @property
    def is_a_chain(self) -> bool:
        """Whether it has conversations that followed from one another, and are now judged apart."""
        return self._plan.mode == "loop" and len(self._loops) > 1

    def likely_calls(self, turns: list[RecordedTurn] | None = None) -> list[LikelyCall]:
        """Each live call, at the recorded lengths."""
        turns = self._asked_turns if turns is None else turns
        return [likely_call(self.config, turn, self._target_of(turn)) for turn in turns]

    @property
    def _asked_turns(self) -> list[RecordedTurn]:
        """Those that will be asked anew, if the model does as it did."""
        first = self._plan.playhead if isinstance(self._plan.playhead, int) else 1
        return [turn for loop in self._loops if loop.is_selected for turn in loop.turns if turn.step.n >= first]

    def _target_of(self, turn: RecordedTurn) -> SwapTarget:
        return self._named or recorded_target(turn.exchange, turn.step.requested_model, self.config)

    def _check(self) -> None:
        self._plan.mocks.check()
        if not (turns := self._asked_turns):
            raise PlayheadError(
                f"run {self.recorded.id} has no model call to ask again, or none from that step on. Give its command."
            )
        rewriter = Rewriter(self._plan, HistoryCache())
        for turn in turns:
            self._target_of(turn)
            if not turn.has_a_safe_path:
                raise PlayheadError(f"step {turn.step.n} has a path that is not sent live. Record the run again.")
            with contextlib.suppress(UnknownHistoryError):
                rewriter.with_words(turn.api, turn.body(RequestChanges()) if rewriter.unfound() else {})
        for old in rewriter.unfound():
            raise PlayheadError(f"--replace: no request that would be sent has '{old}'. Check its spelling and case.")

    def play(self, journal: Sink | None) -> ReplayResult:
        return asyncio.run(self.play_as(new_id(), journal))

    async def play_as(self, run: str, journal: Sink | None) -> ReplayResult:
        live = UpstreamTransport(LocalServer.find(self._surroundings.home))
        try:
            return await self.play_on(live, journal, run=run)
        finally:
            await live.close()

    async def play_on(
        self, live: Transport, journal: Sink | None, budget: CostBudget | None = None, run: str = ""
    ) -> ReplayResult:
        secrets = [*secrets_in_environment(self._surroundings.environment), *self._settings.keys.values()]
        scrubber = Scrubber(secrets, Redactor.from_settings(self.config.redact))
        session = RunSession(self._settings, ResponderTransport(), journal, scrubber, run_id=run)
        copy = session.buffer
        hearing, mocks = ResponseObserver(), MockRegistry(self._plan.mocks)
        rewriter = Rewriter(self._plan, HistoryCache(), edits_words=False)
        swap, meter = (
            ModelSwap(self._settings, live, hearing, rewriter),
            BudgetGuard(budget, self._plan, rewriter.changes),
        )
        caller = EngineClient(self._settings, swap, hearing, mocks, session, meter)
        driver = functools.partial(Driver, plan=self._plan, yardstick=self._yardstick, mocks=mocks, caller=caller)
        ask = functools.partial(self._ask, caller, rewriter)
        drivers = [driver(loop=loop, body_of=lambda turn: turn.body(rewriter.changes), ask=ask) for loop in self._loops]
        problems, is_unfinished = [], False
        session.record_start(Started([], self._tags, replay_of=self.recorded.id, inherited_tags=self._inherited_tags))
        try:
            for place, one in enumerate(drivers):
                copy.add_event(
                    TurnRange(place, [turn.step.id for turn in one.loop.turns], len(copy.recording)), new_id()
                )
                try:
                    await one.drive()
                except InconclusiveError as error:
                    problems.append(scrubber.scrub_text(str(error)))
                    is_unfinished |= isinstance(error, TemporaryError)
                except UnknownHistoryError as error:
                    problems.append(f"step {one.loop.turns[0].step.n} cannot be sent to a model: {error}")
        finally:
            copy.end_open_calls()
            session.finish(0)
        report = await asyncio.to_thread(self._report, copy.recording, drivers, caller, next(iter(problems), None))
        notes = [_APART.format(format_count(len(drivers), "separate conversation"))] if self.is_a_chain else []
        return ReplayResult(
            replace(
                report,
                run=copy.recording.run if journal else None,
                changes=list(rewriter.changes),
                unfired_mocks=mocks.unfired(),
                notes=[*notes, *mocks.notes.values()],
            ),
            copy.recording,
            is_unfinished,
        )

    async def _ask(
        self, caller: EngineClient, rewriter: Rewriter, turn: RecordedTurn, body: Json
    ) -> tuple[str, Message]:
        body = self._edit(turn, body) if self._edit else body
        return await caller.ask(turn, rewriter.with_words(turn.api, body), self._target_of(turn))

    def _report(
        self, recording: Recording, drivers: list[Driver], caller: EngineClient, problem: str | None
    ) -> ReplayReport:
        replayed = read_ended_run(recording, self.config)
        by_id = {step.id: step for step in (*self.judged.steps, *replayed.steps)}
        pairs = [
            (
                [by_id[turn.step.id] for turn in one.loop.turns if is_turn(turn.step)],
                [by_id[id] for id in one.made if is_turn(by_id[id])],
            )
            for one in drivers
        ]
        last = max(range(len(drivers)), key=lambda place: drivers[place].loop.turns[-1].step.ended_at)
        played = {step.n for step in caller.steps if step.kind == "model" and step.source == "tape"}
        report = ReplayReport(
            verdict="same",
            reason="",
            run=None,
            replay_of=self.recorded.id,
            model=self._plan.model,
            text=self._yardstick.final_answer(pairs[last][1]),
            recorded_text=self._yardstick.final_answer(pairs[last][0]),
            answer_changed=False,
            recorded=sum(len(loop.turns) for loop in self._loops),
            steps=caller.steps,
            before=figures_of(step for step in self.recorded.steps if converses(step.api) and step.n not in played),
            after=figures_of(step for step in replayed.steps if not step.replayed),
        )
        if not problem and not any(step.source == "live" for step in caller.steps):
            problem = "no model was asked, since no mock changed a result"
        return with_agreement(report, self._yardstick, pairs, problem)
