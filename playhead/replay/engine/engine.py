"""The agent for a replay with no command: it checks the replay, drives each conversation, and collects the facts."""

import asyncio
import contextlib
from collections.abc import Iterable, Mapping, Sequence

from playhead.analysis.conversation import Conversation, read_conversation
from playhead.formats.recording import Recording
from playhead.journal.entries import Sink
from playhead.journal.environment import secrets_in_environment
from playhead.journal.redaction import Redactor
from playhead.journal.scrub import Scrubber
from playhead.proxy.admission import LocalServer
from playhead.proxy.transports.base import ResponderTransport, Transport
from playhead.proxy.transports.upstream import UpstreamTransport
from playhead.replay.answers import Dialogues, restate_dialogue
from playhead.replay.budget import ReservingBudget
from playhead.replay.comparator import ConversationPair, RunComparator, is_turn
from playhead.replay.diff import TurnRange
from playhead.replay.engine.chat import group_chats
from playhead.replay.engine.client import BodyEdit, EngineClient
from playhead.replay.engine.costs import BudgetGuard, CallEstimate, estimate_call
from playhead.replay.engine.driver import ConversationDriver
from playhead.replay.engine.turns import (
    InconclusiveError,
    MissingResultError,
    RecordedConversation,
    RecordedTurn,
    TemporaryError,
    find_conversations,
)
from playhead.replay.engine.user import SimulatedUser, find_user_conversations
from playhead.replay.matching.normal_form import compile_ignores
from playhead.replay.matching.unmatched_paths import find_unmatched_paths
from playhead.replay.mocks import MockRegistry
from playhead.replay.options import ReplayContext, ReplayOptions
from playhead.replay.recordings import (
    apply_redaction,
    check_descriptions,
    check_live_from,
    check_selection,
    read_ended_run,
    read_run_as_paid,
    with_recorded_rules,
)
from playhead.replay.result import EngineReplayResult, rests_on_simulation
from playhead.replay.simulation.simulator import SimulatorPlan
from playhead.replay.spans import check_messages
from playhead.replay.swap import ModelSwap, ResponseObserver, Rewriter
from playhead.replay.swap_targets import SwapTarget, recorded_target, resolve_target, settings_with_default_keys
from playhead.replay.unchecked import tag_if_unchecked
from playhead.schemas.errors import PlayheadError
from playhead.schemas.events import Started
from playhead.schemas.exchange import new_id
from playhead.schemas.projects import project_of
from playhead.schemas.runs import Run
from playhead.schemas.settings import Config, Rules
from playhead.schemas.spending import CHARGE_TO_VARIABLE
from playhead.session.environment import Redirection
from playhead.session.session import RunSession
from playhead.wire.neutral import RequestChanges
from playhead.wire.translation.cache import HistoryCache, UnknownHistoryError


def live_config(context: ReplayContext) -> Config:
    """Load the settings for the engine's live calls, with the URLs from variables such as `OPENAI_BASE_URL`."""
    return context.config(Redirection.from_environment(context.environment).upstream_urls)


class EngineAgent:
    """Plays the agent's part itself, so that neither the user's code nor any tool runs.

    `tags` are for the new run, and `edit` changes each live request. The constructor sends nothing, and raises
    PlayheadError if the replay cannot start.
    """

    def __init__(
        self,
        recording: Recording,
        options: ReplayOptions,
        context: ReplayContext,
        config: Config,
        tags: Mapping[str, str] | None = None,
        edit: BodyEdit | None = None,
    ) -> None:
        check_messages(recording)
        self.warnings: list[str] = []
        self.config = with_recorded_rules(config, recording)
        self.recorded = read_run_as_paid(recording, self.config)
        # The replay's own recording is redacted by today's settings. What they remove must not count as a difference.
        redacted = apply_redaction(recording, self.config.redact)
        self.redacted_run = self.recorded if redacted is recording else read_run_as_paid(redacted, self.config)

        self._recording = recording
        self._options = options
        self._context = context
        self._edit = edit
        self._recorded_dialogue = read_conversation(self.redacted_run, redacted)
        self._settings = settings_with_default_keys(self.config, context.environment)
        self._named_target = resolve_target(options.model, self.config)
        rules = self.config.rules or Rules()
        self._comparator = RunComparator(
            self.recorded.steps, compile_ignores(options.ignore, options.ignore_paths), rules
        )
        self._conversations = find_conversations(recording, self.recorded, options, self._comparator.is_answer_tool)
        recorded_start = Started.find_latest(recording.events)
        inherited_tags = recorded_start.route_tags if recorded_start else {}
        tags = {**(tags or {}), **tag_if_unchecked(self.recorded, has_agent=False)}
        self._started = Started([], tags, replay_of=self.recorded.id, inherited_tags=inherited_tags)

        check_live_from(options.live_from, len(self.recorded.steps))
        check_selection(options, self.recorded.steps)
        check_descriptions(options, recording)
        options.mocks.check()
        self._check_live_turns()
        self._check_replacements()

        self._simulator_plan = None
        if options.simulate:
            self._simulator_plan = SimulatorPlan(recording, options, self.config, context.environment, context)
        self._user_conversations: dict[RecordedConversation, int] = {}
        if "user" in options.simulate:
            self._user_conversations = find_user_conversations(self._conversations, self._recorded_dialogue)
            if not self._user_conversations:
                self.warnings.append(
                    "the user is not simulated, because the run has no chat that a message could extend"
                )

    @property
    def separate_conversations(self) -> int:
        """How many parts of the run are judged apart, each on its recorded input. A whole chat is one."""
        if self._options.mode == "steps":
            return 1
        return sum(conversation.follows is None for conversation in self._conversations)

    def estimate_calls(self, turns: Sequence[RecordedTurn] | None = None) -> list[CallEstimate]:
        """Estimate each live call at its recorded length. `turns` replaces the turns that the options send live.

        The simulator's calls are included.
        """
        if turns is None:
            turns = self._live_turns()
        estimates = [estimate_call(self.config, turn, self._find_target(turn)) for turn in turns]
        if self._simulator_plan:
            estimates += self._simulator_plan.estimate_calls(turns)
        return estimates

    def _live_turns(self) -> list[RecordedTurn]:
        """Return the turns that will be sent live, if the model behaves as it did in the recording."""
        live_start = self._options.live_start
        first_step = live_start if isinstance(live_start, int) else 1
        turns = []
        for conversation in self._conversations:
            if conversation.is_selected:
                turns += [turn for turn in conversation.turns if turn.step.n >= first_step]
        return turns

    def _find_target(self, turn: RecordedTurn) -> SwapTarget:
        """Return the model that gets a turn. Raises PlayheadError if its upstream cannot be reached."""
        return self._named_target or recorded_target(turn.exchange, turn.step.requested_model, self.config)

    def _check_live_turns(self) -> None:
        turns = self._live_turns()
        if not turns:
            raise PlayheadError(
                f"run {self.recorded.id} has no model call to ask again, or none from that step on. "
                "Replay it with its command."
            )
        for turn in turns:
            self._find_target(turn)
            if not turn.has_safe_path:
                raise PlayheadError(f"step {turn.step.n} has a path that is not safe to send. Record the run again.")

    def _check_replacements(self) -> None:
        """Refuse a `--replace` that would change nothing, by trying it on the recorded requests."""
        rewriter = Rewriter(self._options, HistoryCache())
        for turn in self._live_turns():
            if not rewriter.unmatched_replacements():
                return
            with contextlib.suppress(UnknownHistoryError):
                rewriter.apply_text_edits(turn.api, turn.full_body(RequestChanges()))
        unfound = rewriter.unmatched_replacements()
        if unfound:
            raise PlayheadError(
                f"--replace: no request that would be sent has '{unfound[0]}'. Check its spelling and case."
            )

    def replay(self, journal: Sink | None) -> EngineReplayResult:
        """Replay the recording once. With a journal, the replay is stored as a new run."""
        return asyncio.run(self.replay_async(journal))

    async def replay_async(
        self,
        journal: Sink | None,
        run_id: str | None = None,
        *,
        upstream: Transport | None = None,
        budget: ReservingBudget | None = None,
        max_calls: int | None = None,
    ) -> EngineReplayResult:
        """Replay on the running event loop. Many replays can share one `upstream` client and one `budget`.

        `max_calls` limits the live calls, with their retries and those of the simulator.
        """
        async with contextlib.AsyncExitStack() as cleanup:
            if upstream is None:
                upstream = UpstreamTransport(LocalServer.find(self._context.home))
                cleanup.push_async_callback(upstream.close)
            client = self._create_client(journal, run_id, upstream, budget)
            client.max_calls = max_calls
            if self._simulator_plan:
                client.simulator = self._simulator_plan.start(client.session, journal, budget, client.usage)
                cleanup.push_async_callback(client.simulator.close)
            drivers = self._create_drivers(client)
            stops = await self._drive_all(drivers, client.session)
        return await asyncio.to_thread(self._collect, client, drivers, stops, is_stored=journal is not None)

    def _create_drivers(self, client: EngineClient) -> list[ConversationDriver]:
        chats = group_chats(self._conversations, self._comparator.is_answer_tool)
        drivers = []
        for conversation in self._conversations:
            user = None
            if client.simulator and conversation in self._user_conversations:
                user = SimulatedUser(client.simulator, self._user_conversations[conversation])
            chat = chats[conversation]
            drivers.append(ConversationDriver(conversation, chat, self._options, self._comparator, client, user))
        return drivers

    def _create_client(
        self, journal: Sink | None, run_id: str | None, upstream: Transport, budget: ReservingBudget | None
    ) -> EngineClient:
        secrets = [*secrets_in_environment(self._context.environment), *self._settings.keys.values()]
        scrubber = Scrubber(secrets, Redactor.from_settings(self.config.redact))
        observer = ResponseObserver()
        # The client edits a request before it is recorded, so the swap must not edit it again.
        rewriter = Rewriter(self._options, HistoryCache(), edits_swapped_text=False)
        project = project_of(self.recorded.id)
        return EngineClient(
            settings=self._settings,
            session=RunSession(self._settings, ResponderTransport(), journal, scrubber, run_id=run_id, project=project),
            swap=ModelSwap(self._settings, upstream, observer, rewriter),
            observer=observer,
            rewriter=rewriter,
            mocks=MockRegistry(self._options.mocks),
            budget_guard=BudgetGuard(budget, self.config, self._options, rewriter.changes),
            find_target=self._find_target,
            paying_key=self._context.environment.get(CHARGE_TO_VARIABLE),
            edit=self._edit,
        )

    async def _drive_all(self, drivers: Sequence[ConversationDriver], session: RunSession) -> list[InconclusiveError]:
        """Drive each conversation in turn. Return the errors that stopped any of them."""
        stops: list[InconclusiveError] = []
        session.record_start(self._started)
        try:
            for index, driver in enumerate(drivers):
                turns = driver.conversation.turns
                turn_range = TurnRange(index, [turn.step.id for turn in turns], after=len(session.buffer.recording))
                session.buffer.add_event(turn_range, new_id())
                try:
                    await driver.drive()
                except InconclusiveError as error:
                    stops.append(error)
                except UnknownHistoryError as error:
                    stops.append(InconclusiveError(f"step {turns[0].step.n} cannot be sent to a model: {error}"))
        finally:
            session.buffer.end_open_calls()
            session.finish(0)
        return stops

    def _read_dialogue(self, replayed: Run, recording: Recording, pairs: Iterable[ConversationPair]) -> Conversation:
        """Return what the replay said to the user."""
        if self._options.mode == "loop":
            return read_conversation(replayed, recording)
        # No request had a new answer in its history, so only the recording shows how the steps belong together.
        return restate_dialogue(self._recorded_dialogue, pairs, self._comparator)

    def _collect(
        self,
        client: EngineClient,
        drivers: Sequence[ConversationDriver],
        stops: Sequence[InconclusiveError],
        is_stored: bool,
    ) -> EngineReplayResult:
        recording = client.session.buffer.recording
        replayed = read_ended_run(recording, self.config)
        steps = {step.id: step for step in (*self.redacted_run.steps, *replayed.steps)}

        taken_over = {conversation for driver in drivers for conversation in driver.taken_over}
        drivers = [driver for driver in drivers if driver.conversation not in taken_over]
        pairs = {}
        for driver in drivers:
            turns = [turn for conversation in (driver.conversation, *driver.taken_over) for turn in conversation.turns]
            pairs[driver] = ConversationPair(
                recorded=[steps[turn.step.id] for turn in turns if is_turn(turn.step)],
                received=[steps[step_id] for step_id in driver.step_ids if is_turn(steps[step_id])],
            )
        reached = [driver for driver in drivers if driver.step_ids or not driver.conversation.follows]
        last_driver = max(reached, key=lambda driver: driver.conversation.turns[-1].step.ended_at)
        first_stop = next(iter(stops), None)
        simulation = client.simulator.summary if client.simulator else None

        return EngineReplayResult(
            options=self._options,
            replay_of=self.recorded.id,
            recording=recording,
            comparator=self._comparator,
            steps=client.steps,
            is_stored=is_stored,
            changes=list(client.rewriter.changes),
            unfired_mocks=client.mocks.unfired(),
            unmatched_paths=find_unmatched_paths(
                self._options.ignore_paths, [self._recording], [*self.recorded.steps, *replayed.steps]
            ),
            notes=list(client.mocks.notes.values()),
            simulation=simulation,
            is_simulated=rests_on_simulation(simulation, recording, self._recording),
            conversations=list(pairs.values()),
            final_conversation=pairs[last_driver],
            recorded_steps=self.recorded.steps,
            replayed_steps=replayed.steps,
            recorded_turns=sum(len(conversation.turns) for conversation in self._conversations),
            separate_conversations=self.separate_conversations,
            dialogues=Dialogues(self._recorded_dialogue, self._read_dialogue(replayed, recording, pairs.values())),
            stop_reason=client.session.scrubber.scrub_text(str(first_stop)) if first_stop else None,
            lacks_tool_result=isinstance(first_stop, MissingResultError),
            is_unfinished=any(isinstance(stop, TemporaryError) for stop in stops),
        )
