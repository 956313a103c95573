"""Asks a model for the tool results and the user's turns that a recording does not have.

A `SimulatorPlan` belongs to an agent, and holds what all of its replays share. It starts a `Simulator` for each replay.
"""

import asyncio
import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple, NoReturn

from msgspec.structs import replace

from playhead.analysis.conversation import Conversation, read_conversation
from playhead.analysis.formatting import shorten
from playhead.formats.recording import Recording
from playhead.journal.entries import Sink
from playhead.proxy.run_usage import RunUsage
from playhead.replay.bindings import NOWHERE
from playhead.replay.budget import ReservingBudget
from playhead.replay.comparator import is_turn
from playhead.replay.engine.costs import CallEstimate
from playhead.replay.engine.turns import InconclusiveError, RecordedTurn, TemporaryError
from playhead.replay.matching.calls import RecordedCalls
from playhead.replay.mocks import MockOutcome
from playhead.replay.options import RECORDED, ReplayContext, ReplayOptions
from playhead.replay.recordings import apply_redaction, find_offered_tools, read_ended_run
from playhead.replay.report import Simulation
from playhead.replay.side_model import SideModel, SidePrompt
from playhead.replay.simulation.prompts import (
    SimulatorPrompt,
    ToolEvidence,
    UnusableReplyError,
    UserMove,
    read_tool_reply,
    read_user_reply,
    write_tool_prompt,
    write_user_prompt,
)
from playhead.replay.simulation.results import AnsweredRequest, ToolRequest, read_real_results, read_results
from playhead.replay.swap_targets import recorded_target, resolve_target
from playhead.schemas.errors import PlayheadError
from playhead.schemas.exchange import Exchange
from playhead.schemas.messages import Api, Tool
from playhead.schemas.runs import JUDGE_TAG, JUDGED_RUN_TAG, Run
from playhead.schemas.settings import Config
from playhead.schemas.steps import Step
from playhead.session.session import RunSession
from playhead.wire import mcp
from playhead.wire.providers.registry import DEFAULT_API

_ROLE = "simulator"
_MAX_CALLS = 200
_MAX_RESULTS_LENGTH = 48_000
_CHARACTERS_PER_TOKEN = 2  # few enough for JSON, and to leave room for the rest of the prompt


class SimulatorPlan:
    """The model that simulates for one recording, and what it may read.

    `environment` has the model's key, and the `context` has other runs that lend their real tool results. The
    constructor sends nothing, and raises PlayheadError if the model is unknown, or if a route's `require` keeps the
    recording from it.
    """

    def __init__(
        self,
        recording: Recording,
        options: ReplayOptions,
        config: Config,
        environment: Mapping[str, str],
        context: ReplayContext,
    ) -> None:
        self.config = config
        self.plays_tools = "tools" in options.simulate
        self.plays_user = "user" in options.simulate
        self.has_command = bool(options.command)
        self._environment = environment
        self._source = recording
        self._context = context

        redacted = apply_redaction(recording, config.redact)
        self._run = read_ended_run(redacted, config)
        self.dialogue = read_conversation(self._run, redacted)
        self._recorded_results = read_real_results(self._run, redacted)
        self._tools = find_offered_tools(redacted)
        self._listed_tools = _find_listed_tools(redacted) if options.command else {}

        self.label, self._api = _choose_model(options, self._run, recording, config)
        self._model = self.create_model(None)
        obstacle = self._find_obstacle(recording, self._run)
        if obstacle:
            raise PlayheadError(f"--simulate: {obstacle}, and name it with --simulator.")

    def start(
        self, session: RunSession, journal: Sink | None, budget: ReservingBudget | None, usage: RunUsage
    ) -> "Simulator":
        """Return a simulator for one replay."""
        return Simulator(self, session, journal, budget, usage)

    def create_model(self, journal: Sink | None) -> SideModel:
        return SideModel(self.label, self.config, self._environment, journal, role=_ROLE, api=self._api)

    def prepare(self, prompt: SimulatorPrompt, session: RunSession | None = None) -> SidePrompt:
        """Write a request. A replay's `session` has the secrets to remove, and calls that may have taken new routes."""
        recordings = [session.buffer.recording] if session else []
        messages = prompt.messages(session.scrubber.scrub_text if session else str)
        return self._model.prepare(messages, None, self._tags, recordings, run_tags=self._run.tags)

    @property
    def _tags(self) -> dict[str, str]:
        """The tags of a call's own run. They name each run that it may quote, so that it is deleted with any."""
        lenders = enumerate(self._context.other_runs, start=1)
        tags = {f"{JUDGED_RUN_TAG}.{number}": lender.run for number, lender in lenders}
        return {JUDGE_TAG: _ROLE, JUDGED_RUN_TAG: self._source.run, **tags}

    def _find_obstacle(self, recording: Recording, run: Run) -> str | None:
        """Say why the simulator must not read a run, or return None if it may."""
        messages = SimulatorPrompt("", []).messages(str)
        return self._model.prepare(messages, None, self._tags, [recording], run_tags=run.tags).obstacle

    @functools.cached_property
    def _real_results(self) -> list[AnsweredRequest]:
        """The results of the recorded run, and then those of the other runs that the simulator may read."""
        results = list(self._recorded_results)
        known = self._context.other_results
        for other in self._context.other_runs:
            if (self.label, other.run) not in known:
                known[self.label, other.run] = self._read_other_run(other)
            results += known[self.label, other.run]
        return results

    def _read_other_run(self, recording: Recording) -> list[AnsweredRequest]:
        redacted = apply_redaction(recording, self.config.redact)
        run = read_ended_run(redacted, self.config)
        if self._find_obstacle(recording, run):
            return []
        return read_real_results(run, redacted)

    def knows_tool(self, name: str) -> bool:
        """Return whether the recorded agent has this tool. A model may call one that does not exist."""
        return name in self._tools or any(step.tool.name == name for step in self._run.steps if step.tool)

    def examples_for(self, request: ToolRequest) -> list[AnsweredRequest]:
        """Return the real results of a request's tool. Those of an equal call come first."""
        examples = [answered for answered in self._real_results if answered.request.has_same_tool(request)]
        return sorted(examples, key=lambda answered: answered.request.text != request.text)

    def tool_prompt(
        self, request: ToolRequest, replay: Recording | None = None, earlier: Sequence[AnsweredRequest] = ()
    ) -> SimulatorPrompt:
        """Ask for a tool's result. The `replay` so far may offer tools that the recording did not."""
        tools = self._listed_tools | self._tools
        if replay:
            tools |= find_offered_tools(replay)
        definition = next((tools[name] for name in sorted(request.names) if name in tools), None)
        evidence = ToolEvidence(definition, self.examples_for(request), self._recorded_results, earlier)
        max_length = min(_MAX_RESULTS_LENGTH, self._model.room_tokens * _CHARACTERS_PER_TOKEN)
        return write_tool_prompt(request, evidence, max_length)

    def estimate_calls(self, live_turns: Sequence[RecordedTurn]) -> list[CallEstimate]:
        """Estimate the simulator's calls, supposing that each tool call and each answer in these turns is new."""
        calls = [call for turn in live_turns for call in turn.step.tool_calls]
        estimates = []
        if self.plays_tools:
            names = [call.name for call in calls] or list(self._tools)[:1]
            for name, count in Counter(names).items():
                estimates += [self._estimate(self.tool_prompt(ToolRequest.of_call(name, {})))] * count
        if self.plays_user:
            answer_count = sum(not turn.step.tool_calls for turn in live_turns)
            estimates += [self._estimate(write_user_prompt(self.dialogue, self.dialogue, None))] * max(answer_count, 1)
        return estimates

    def _estimate(self, prompt: SimulatorPrompt) -> CallEstimate:
        estimate = self._model.estimate(self.prepare(prompt))
        return CallEstimate(estimate.model, estimate.usage, estimate.cost_usd)


def _find_listed_tools(recording: Recording) -> dict[str, Tool]:
    """Return the tools that MCP servers listed, by their names there. A model may know them by other names."""
    tools: dict[str, Tool] = {}
    for call in RecordedCalls(recording, ()).all:
        if call.rpc and call.rpc.method == mcp.LIST and call.exchange.response:
            tools |= {tool.name: tool for tool in mcp.parse_tool_list(call.exchange.response.body)}
    return tools


def _choose_model(options: ReplayOptions, run: Run, recording: Recording, config: Config) -> tuple[str, Api]:
    """Return the simulator's name, and the API to call it in unless its upstream is known to speak another."""
    step, exchange = _find_main_call(run, recording)
    label = options.simulator or options.model or RECORDED
    try:
        target = resolve_target(label, config, "--simulator") or recorded_target(exchange, step.requested_model, config)
    except PlayheadError as error:
        if label != RECORDED:
            raise
        raise PlayheadError(f"the simulator is the recorded model unless --simulator names one, but {error}") from None
    if config.upstreams[target.upstream].url == NOWHERE:
        raise PlayheadError(
            f"the simulator {target.label} has no address. Add --upstream {target.upstream}=URL, "
            "or name another model with --simulator."
        )

    replay_target = resolve_target(options.model, config)
    gets_the_agents_calls = target.upstream in (step.upstream, replay_target and replay_target.upstream)
    assert step.api
    return target.label, step.api if gets_the_agents_calls else DEFAULT_API


def _find_main_call(run: Run, recording: Recording) -> tuple[Step, Exchange]:
    """Return a call to the model that took the most turns in a run."""
    turns = [step for step in run.steps if is_turn(step)] or [step for step in run.steps if step.api]
    counts = Counter(step.requested_model for step in turns)
    for step in sorted(turns, key=lambda step: -counts[step.requested_model]):
        call = recording.call(step.id)
        if call:
            return step, call[0]
    raise PlayheadError("--simulate needs a recording with a model call. Record the run first, or drop --simulate.")


class _ChatRound(NamedTuple):
    """Where a chat stands when the user writes a message."""

    tool_calls: int  # so far
    answer: str
    message: str


class Simulator:
    """Simulates for the one replay that `session` records. It answers one question at a time, so that each answer can
    agree with those before it.

    Its calls spend from `budget`, and count towards the limits in `usage`, except `run_steps`: they stand for tools and
    users, which take no step in a real run. Each method raises InconclusiveError if it gets no usable answer, and from
    then on.
    """

    def __init__(
        self,
        plan: SimulatorPlan,
        session: RunSession,
        journal: Sink | None,
        budget: ReservingBudget | None,
        usage: RunUsage,
    ) -> None:
        self.plan = plan
        self.summary = Simulation(model=plan.label)
        """What it has done so far."""
        self.scrubber = session.scrubber
        self._session = session
        self._is_stored = journal is not None
        self._budget = budget
        self._usage = usage
        self._model = plan.create_model(journal)
        self._outcomes: dict[ToolRequest, MockOutcome] = {}
        self._last_round: _ChatRound | None = None
        self._stop: InconclusiveError | None = None
        self._lock = asyncio.Lock()

    async def tool_result(self, request: ToolRequest) -> MockOutcome:
        """Make up a tool's result. An equal call gets the same result again."""
        try:
            async with self._lock:
                if request not in self._outcomes:
                    self._outcomes[request] = await self._write_result(request)
        except asyncio.CancelledError:
            self._note_failure(TemporaryError(f"the agent did not wait for the simulator's result of {_name(request)}"))
            raise
        self.summary = replace(self.summary, tool_results=self.summary.tool_results + 1)
        return self._outcomes[request]

    async def _write_result(self, request: ToolRequest) -> MockOutcome:
        replay = self._session.buffer.recording
        earlier = read_results(self._read_replay(), replay)
        # The engine records the results of parallel calls only once it has them all.
        recorded_calls = {answered.request.text for answered in earlier}
        for asked, outcome in self._outcomes.items():
            if asked.text not in recorded_calls:
                earlier.append(AnsweredRequest(asked, outcome.text, is_error=outcome.error is not None))

        subject = f"the result of {_name(request)}"
        reply = await self._ask(self.plan.tool_prompt(request, replay, earlier), subject)
        try:
            return read_tool_reply(reply, self.plan.examples_for(request), is_for_code=self.plan.has_command)
        except UnusableReplyError as error:
            self._fail(subject, f"its reply {error}")

    async def user_turn(self, next_message: str | None) -> str | UserMove:
        """Decide what the user does after the agent's latest answer. `next_message` is the recorded user's next one."""
        run = self._read_replay()
        replayed = read_conversation(run, self._session.buffer.recording)
        subject = "the user's next turn"
        reply = await self._ask(write_user_prompt(self.plan.dialogue, replayed, next_message), subject)
        try:
            move = read_user_reply(reply, has_next_message=next_message is not None)
        except UnusableReplyError as error:
            self._fail(subject, f"its reply {error}")

        if isinstance(move, str) and self._goes_in_circles(run, replayed, move):
            move = UserMove.DONE
        if isinstance(move, str):
            self.summary = replace(self.summary, user_turns=self.summary.user_turns + 1)
        elif move is UserMove.DONE and next_message is not None:
            self.summary = replace(self.summary, ended_chat=True)
        return move

    def _goes_in_circles(self, run: Run, replayed: Conversation, message: str) -> bool:
        """Note a round of the chat, and return whether it only repeats the one before, as two models' goodbyes do.

        The user first gets as many messages as were recorded.
        """
        answer = replayed.entries[-1].text if replayed.entries else ""
        previous = self._last_round
        self._last_round = _ChatRound(run.tool_calls, answer, message)
        return self._last_round == previous and len(replayed.user_turns) >= len(self.plan.dialogue.user_turns)

    def give_up(self, reason: str) -> NoReturn:
        """End the simulation, and so make the replay inconclusive."""
        error = InconclusiveError(reason)
        self._note_failure(error)
        raise error

    async def close(self) -> None:
        await self._model.close()

    def _read_replay(self) -> Run:
        return read_ended_run(self._session.buffer.recording, self.plan.config)

    async def _ask(self, prompt: SimulatorPrompt, subject: str) -> str:
        if self._stop:
            raise self._stop
        if self.summary.calls >= _MAX_CALLS:
            self._fail(subject, f"it has been called {_MAX_CALLS} times, which is the most for one replay")
        if reached := self._usage.reached_limit(replace(self.plan.config.limits, run_steps=None)):
            self._fail(subject, f"this run {reached}")

        request = self.plan.prepare(prompt, self._session)
        has_ceiling = self._budget is not None and self._budget.ceiling is not None
        if has_ceiling and self._model.estimate(request).cost_usd is None:
            self._fail(subject, f"--budget cannot be enforced, as {self.plan.label} has no price. Add it to [prices]")

        answer = await self._model.ask(request, self._budget)
        if answer.run:
            self._count_call(answer.run, answer.tokens, answer.cost_usd)
        if answer.failure:
            self._fail(subject, answer.failure, answer.may_retry)
        if prompt.mark in answer.text:
            self._fail(subject, "its reply repeats the prompt. Name a stronger model with --simulator")
        return answer.text

    def _count_call(self, run_id: str, tokens: int, cost_usd: float | None) -> None:
        self._usage.tokens += tokens
        self._usage.cost += cost_usd or 0.0

        summary = self.summary
        total = None
        if summary.cost_usd is not None and cost_usd is not None:
            total = summary.cost_usd + cost_usd
        runs = [*summary.runs, run_id] if self._is_stored else []
        self.summary = replace(summary, calls=summary.calls + 1, cost_usd=total, runs=runs)

    def _fail(self, subject: str, problem: str, may_retry: bool = False) -> NoReturn:
        message = f"the simulator did not write {subject}: {problem}"
        error = TemporaryError(message) if may_retry else InconclusiveError(message)
        self._note_failure(error)
        raise error

    def _note_failure(self, error: InconclusiveError) -> None:
        if not self._stop:
            self._stop = error
            self.summary = replace(self.summary, failure=self.scrubber.scrub_text(str(error)))


def _name(request: ToolRequest) -> str:
    return shorten(min(request.names), 100)
