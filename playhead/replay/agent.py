"""Replays a recording under the user's own command."""

import contextlib
import json
import socket
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from playhead.analysis.conversation import Conversation, read_conversation
from playhead.formats.recording import Recording
from playhead.journal.entries import Sink
from playhead.journal.redaction import Redactor
from playhead.journal.scrub import Scrubber
from playhead.proxy.server import listen
from playhead.proxy.settings import Settings
from playhead.proxy.transports.base import Transport
from playhead.proxy.transports.stack import TransportStack
from playhead.replay.answers import Dialogues
from playhead.replay.aws_variables import adjust_aws_variables
from playhead.replay.bindings import (
    NOWHERE,
    UpstreamBindings,
    mask_provider_keys,
    placeholders_for_missing_keys,
    trial_variables,
)
from playhead.replay.budget import BUDGET_SPENT
from playhead.replay.call_budget import BudgetTransport, CostCountingSink, SharedBudget
from playhead.replay.comparator import RunComparator, find_executed_calls
from playhead.replay.engine.costs import CallEstimate
from playhead.replay.engine.turns import RecordedTurn
from playhead.replay.live import LiveUpstreams
from playhead.replay.matching.matcher import Matcher
from playhead.replay.matching.normal_form import compile_ignores
from playhead.replay.matching.unmatched_paths import find_unmatched_paths
from playhead.replay.offline.network import Gateway, OfflineNetwork, offline_network
from playhead.replay.options import ANY_HOST, ReplayContext, ReplayOptions
from playhead.replay.player import Player
from playhead.replay.recordings import (
    apply_redaction,
    check_descriptions,
    check_live_from,
    check_selection,
    find_task,
    read_ended_run,
    read_run_as_paid,
    with_recorded_rules,
)
from playhead.replay.report import SandboxReport
from playhead.replay.result import CommandReplayResult, ForkFacts, OriginalRun, rests_on_simulation
from playhead.replay.sandbox.bubblewrap import Sandbox
from playhead.replay.sealing import ToolSeal
from playhead.replay.spans import check_exact_bytes
from playhead.replay.swap import Rewriter
from playhead.replay.swap_targets import settings_with_default_keys
from playhead.replay.transport import ReplayTransport
from playhead.replay.unchecked import tag_if_unchecked
from playhead.replay.unrecorded_tools import UnrecordedTools
from playhead.replay.usage import TapeUsage, summarize_usage
from playhead.schemas.events import Exited, Started
from playhead.schemas.exchange import Exchange, Fault
from playhead.schemas.projects import project_of
from playhead.schemas.settings import Rules
from playhead.session.coding_agents import with_proxy_arguments
from playhead.session.environment import key_variable_names, without_server_access
from playhead.session.process import task_as_variable
from playhead.session.session import RunSession, SessionMode, SessionResult
from playhead.session.terminal import run_in_terminal
from playhead.wire.paths import carries_a_prompt
from playhead.wire.providers.registry import detect_api


@dataclass(frozen=True)
class ActiveReplay:
    """A replay whose proxy is listening, with the command to start against it."""

    session: RunSession
    transport: ReplayTransport
    command: list[str]
    environment: dict[str, str]
    is_stored: bool
    network: OfflineNetwork | None
    """None if the command may reach any host."""

    def blocked_hosts(self) -> list[str]:
        return self.network.blocked_hosts() if self.network else []


class CommandAgent:
    """Runs the user's command against a proxy that answers from a recording.

    With an empty recording, it records the command afresh. The constructor starts nothing, and raises PlayheadError if
    the replay cannot or must not start. `tags` are for the new run, and `budget` admits each of its model calls.
    """

    def __init__(
        self,
        recording: Recording,
        options: ReplayOptions,
        context: ReplayContext,
        tags: Mapping[str, str] | None = None,
        budget: SharedBudget | None = None,
    ) -> None:
        check_exact_bytes(recording)
        self._budget = budget
        self._recording = recording
        self._options = options
        self._context = context
        self._recorded_start = Started.find_latest(recording.events)  # None for a run that came through `serve`
        self._matcher = Matcher(recording, compile_ignores(options.ignore, options.ignore_paths))
        tape = self._matcher.tape

        self.bindings = UpstreamBindings(options, context, tape.all, self._recorded_start)
        self.config = with_recorded_rules(self.bindings.build_config(), recording)
        self._rules = self.config.rules or Rules()
        self.swap_targets = self.bindings.swap_targets(self.config) if options.is_live else {}
        original = read_ended_run(recording, self.config)
        self._tags = {**(tags or {}), **tag_if_unchecked(original, has_agent=True)}
        self._dialogue = read_conversation(original, recording)
        self._task = task_as_variable(find_task(recording), options.command)

        check_live_from(options.live_from, len(tape.steps))
        check_selection(options, tape.steps)
        check_descriptions(options, recording)
        options.mocks.check()
        self._comparator = RunComparator(tape.steps, self._matcher.ignores, self._rules, tape.forced_tools())
        self._tools = UnrecordedTools(tape, self.bindings.unreachable_services, options.caller)
        self._sandbox = None
        if options.sandbox:
            self._sandbox = Sandbox(context.environment)
            contained = self._tools.find_shell_and_edit_tools(self._rules)
            if options.is_sealed:
                contained += self._tools.find_offered_shell_and_edit_tools(self._rules)
            self._options = replace(options, allow_tools=(*options.allow_tools, *contained))
        self.warnings = self._check_tools(self._tools)
        if self._sandbox:
            self.warnings.append(self._sandbox.describe_limits())
        else:
            self.warnings += self._tools.offer_sandbox(self._rules)
        self._simulator_plan = None
        if options.simulate:
            # A simulator loads an HTTP client, which an offline replay must do without.
            from playhead.replay.simulation.simulator import SimulatorPlan

            environment = self.bindings.environment
            self._simulator_plan = SimulatorPlan(recording, options, self.config, environment, context)

    def estimate_simulator_calls(self, live_turns: Sequence[RecordedTurn]) -> list[CallEstimate]:
        """Estimate the simulator's calls, given the recorded turns that will be sent live."""
        return self._simulator_plan.estimate_calls(live_turns) if self._simulator_plan else []

    def _check_tools(self, tools: UnrecordedTools) -> list[str]:
        """Refuse a replay that could repeat a side effect, and return warnings about the tools that may really run."""
        options = self._options
        if options.is_sealed:  # the seal stands in front of every tool that is not allowed to run
            tools.check_none_runs(options.allow_tools, self._comparator.is_answer_tool)
            tools.check_side_effects(self._rules, options.allow_tools)
            allowed_mocks = [name for name in options.mocks.tools if name in options.allow_tools]
            return tools.warnings() + tools.check_mocks(allowed_mocks, self._rules, options.allow_tools)

        # Offline, the model cannot call a tool that it never called on the tape, so that tool's settings do not apply.
        rules_for_mocks = self._rules if options.is_live else Rules()
        mock_warnings = tools.check_mocks(options.mocks.tools, rules_for_mocks, options.allow_tools)
        tools.check_live_tools(options.live_tools)
        tools.check_side_effects(self._rules, options.allow_tools)

        warnings = tools.warnings() + mock_warnings
        if options.simulate:
            warnings += tools.check_simulation()
        elif options.is_live:
            tools.check_cut_off_tools(self._rules, {*options.allow_tools, *options.live_tools, *options.mocks.tools})
            warnings += tools.live_warnings(self._rules)
        return warnings

    def replay(self, journal: Sink | None) -> CommandReplayResult:
        """Run the command once in the user's terminal. With a journal, the replay is stored as a new run."""
        sandbox_report = None
        if self._sandbox:
            with self._sandbox.open_layer() as layer:
                with self.start(journal) as active:
                    process = run_in_terminal(layer.wrap(active.command), active.environment)
                sandbox_report = layer.report()
        else:
            with self.start(journal) as active:
                process = run_in_terminal(active.command, active.environment)
        ended = active.session.finish(process.exit_code, process.stderr, process.was_interrupted)
        return self.collect(active, ended, sandbox_report)

    @contextlib.contextmanager
    def start(
        self,
        journal: Sink | None,
        listener: socket.socket | None = None,
        gateway: Gateway | None = None,
        hides_keys: bool = True,
    ) -> Iterator[ActiveReplay]:
        """Serve one replay for a caller that plays the command's part, and then calls `collect`.

        `listener` and `gateway` are for a caller whose clients outlive one replay, as in pytest. Without
        `hides_keys`, such a client gets the providers' real keys even offline.
        """
        self._matcher.rewind()
        environment = self._build_environment(hides_keys)
        started = self._describe_start(environment)
        with contextlib.ExitStack() as cleanup:
            listener = listener or cleanup.enter_context(listen("127.0.0.1", 0))
            environment["PLAYHEAD_TURNS"] = str(cleanup.enter_context(turns_file(self._dialogue.user_turns)))
            network = None
            needs_no_network = not self._options.is_live or self._options.is_sealed
            if needs_no_network and ANY_HOST not in self._options.allow_network:
                gateway = gateway or cleanup.enter_context(Gateway(self._context.environment))
                closed_ports = self.bindings.real_ports() - {listener.getsockname()[1]}
                network = cleanup.enter_context(offline_network(gateway, self._options.allow_network, closed_ports))
                environment |= network.variables(self._context.environment)

            session, transport = self._create_session(journal, started, cleanup)
            serving = session.serve_command(started, self.bindings.paths, environment, listener)
            environment = cleanup.enter_context(serving)
            command = with_proxy_arguments(started.command, environment)
            yield ActiveReplay(session, transport, command, environment, journal is not None, network)

    def _build_environment(self, hides_keys: bool) -> dict[str, str]:
        """Return the command's variables, apart from those that point at the proxy or block the network."""
        given = self._context.environment
        dotenv = self.bindings.dotenv
        environment = without_server_access(given, is_offline=not self._options.is_live)
        environment |= placeholders_for_missing_keys(self._matcher.calls, self._recorded_start, given, dotenv.values)
        if hides_keys and not self._options.is_live:
            environment |= mask_provider_keys(self.bindings.provider_keys(), given, dotenv)
        environment = adjust_aws_variables(environment, self._matcher.calls, self._options, self.bindings)
        # The Agents SDK exports its traces straight to OpenAI, whatever the base URL.
        environment["OPENAI_AGENTS_DISABLE_TRACING"] = "1"
        environment["PLAYHEAD_TASK"] = self._task
        return environment | trial_variables(self._recorded_start)

    def _describe_start(self, environment: Mapping[str, str]) -> Started:
        return Started(
            [argument.replace("{input}", self._task) for argument in self._options.command],
            tags=self._tags,
            variables=self.bindings.variables,
            keys=key_variable_names(environment),
            dotenv_keys=key_variable_names(self.bindings.dotenv.values),
            trial=trial_variables(self._recorded_start),
            inherited_tags=self._recorded_start.route_tags if self._recorded_start else {},
            replay_of=self._recording.run if len(self._recording) else None,
        )

    def _create_session(
        self, journal: Sink | None, started: Started, cleanup: contextlib.ExitStack
    ) -> tuple[RunSession, ReplayTransport]:
        """Assemble the proxy. An offline replay gets no upstream client at all."""
        scrubber = Scrubber(self.bindings.secrets, Redactor.from_settings(self.config.redact))
        player = Player(self._matcher, scrubber, keep_ids=journal is None, caller=self._options.caller)
        sink = journal
        if self._options.is_live:
            keyed_settings = settings_with_default_keys(self.config, self.bindings.environment)
            scrubber.learn(keyed_settings.keys.values())
            # The stack has the recording's tags, so that a route's data boundary holds in a fork too.
            stack = TransportStack(self._context.home, self.bindings.environment, tags=started.route_tags)
            cleanup.enter_context(stack)
            live = LiveUpstreams(keyed_settings, self.bindings.open_upstream(), stack, self.swap_targets)
            settings = stack.configure(self.config)
            mode = SessionMode.LIVE_REPLAY
        else:
            live = None
            settings = Settings.offline(self.config)
            mode = SessionMode.OFFLINE_REPLAY

        transport = ReplayTransport(self._options, self.config, player, live)
        outermost: Transport = transport
        if self._budget:
            assert journal  # only a live replay has a budget, and it is always stored
            sink = CostCountingSink(journal, self._budget)
            outermost = BudgetTransport(transport, self._budget, Fault("limit", f"{BUDGET_SPENT}."))
        session = RunSession(settings, outermost, sink, scrubber, mode=mode, project=project_of(self._recording.run))
        if self._simulator_plan and live:
            budget = self._budget.for_simulator if self._budget else None
            usage = live.stack.usage_of(session.run_id)
            transport.simulator = self._simulator_plan.start(session, journal, budget, usage)
        transport.lost_hooks.hooks = session.hook_names
        if self._options.is_sealed:
            allowed = self._options.allow_tools
            transport.seal = ToolSeal(self._tools, self._comparator, self._rules, allowed, scrubber)
            transport.seal.hooks = session.hook_names
        return session, transport

    def collect(
        self, active: ActiveReplay, ended: SessionResult, sandbox: SandboxReport | None = None
    ) -> CommandReplayResult:
        """Gather the facts of a replay whose command has ended."""
        transport = active.transport
        player = transport.player
        recorded_exit = Exited.find_latest(self._recording.events)
        usage = summarize_usage(self._recording, player.calls, player.played, self._rules)
        fork = None
        changes = []
        if transport.live:
            fork = self._collect_fork(ended.recording, transport.live.rewriter)
            changes = list(transport.live.rewriter.changes)
        simulation = transport.simulator.summary if transport.simulator else None
        return CommandReplayResult(
            options=self._options,
            replay_of=self._recording.run,
            recording=ended.recording,
            comparator=self._comparator,
            steps=list(transport.steps),
            is_stored=active.is_stored,
            was_interrupted=ended.was_interrupted,
            changes=changes,
            unfired_mocks=transport.mocks.unfired(),
            unmatched_paths=self._find_unmatched_paths(ended.recording, fork),
            ignored_by_default=self._matcher.volatile_values.labels,
            notes=[*transport.notes, *transport.mocks.notes.values()],
            simulation=simulation,
            is_simulated=rests_on_simulation(simulation, ended.recording, self._recording),
            lacks_tool_result=bool(transport.seal and transport.seal.has_refused_a_tool),
            usage=usage,
            dialogues=self._read_dialogues(ended.recording, usage, fork),
            exit_code=ended.exit_code,
            recorded_exit_code=recorded_exit.code if recorded_exit else None,
            misses=list(player.misses),
            complaints=[*transport.complaints, *ended.complaints],
            refused_calls=ended.refused,
            blocked_hosts=active.blocked_hosts(),
            sandbox=sandbox,
            fork=fork,
        )

    def _find_unmatched_paths(self, recording: Recording, fork: ForkFacts | None) -> list[str]:
        steps = [*fork.original.run.steps, *fork.replayed.steps] if fork and fork.original else []
        return find_unmatched_paths(self._options.ignore_paths, [self._recording, recording], steps)

    def _read_dialogues(self, recording: Recording, usage: TapeUsage, fork: ForkFacts | None) -> Dialogues:
        if fork:
            recorded = fork.original.dialogue if fork.original else Conversation()
            return Dialogues(recorded, read_conversation(fork.replayed, recording))
        # Offline, the agent can only have said what the tape played.
        played_ids = {step.id for step in usage.played}
        played = tuple(entry for entry in self._dialogue.entries if entry.step in played_ids)
        return Dialogues(self._dialogue, Conversation(played))

    def _collect_fork(self, recording: Recording, rewriter: Rewriter) -> ForkFacts | None:
        if not len(recording):
            return None
        original = self._read_original()
        return ForkFacts(
            original=original,
            replayed=read_ended_run(recording, self.config),
            executed_calls=find_executed_calls(recording, self._matcher.ignores) if original else [],
            upstreams_without_url={name for name, upstream in self.config.upstreams.items() if upstream.url == NOWHERE},
            has_edited=rewriter.has_edited,
            unfound_texts=rewriter.unmatched_replacements(),
            unswapped_call=_find_unswapped_call(recording),
        )

    def _read_original(self) -> OriginalRun | None:
        if not len(self._recording):
            return None
        redacted = apply_redaction(self._recording, self.config.redact)
        run = read_run_as_paid(redacted, self.config)
        comparator = RunComparator(run.steps, self._matcher.ignores, self._rules)
        return OriginalRun(
            run, comparator, find_executed_calls(redacted, self._matcher.ignores), read_conversation(run, redacted)
        )


@contextlib.contextmanager
def turns_file(user_turns: list[str]) -> Iterator[Path]:
    """Write the user's turns as JSON, in a folder that only its owner can open, and remove them afterwards."""
    with tempfile.TemporaryDirectory(prefix="playhead-") as folder:
        path = Path(folder, "turns.json")
        path.touch(mode=0o600)
        # Only ASCII, so that a command reads it right whatever its locale.
        path.write_text(json.dumps(user_turns))
        yield path


def _find_unswapped_call(recording: Recording) -> Exchange | None:
    """Return the first live call that sent a prompt to an API in which Playhead cannot swap the model."""
    for call, _ in recording.calls():
        if not call.replayed and not detect_api(call.request) and carries_a_prompt(call.request):
            return call
    return None
