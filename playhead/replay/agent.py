"""Replays a recording under the user's own agent."""

import contextlib
import dataclasses
import socket
from collections.abc import Iterator
from dataclasses import dataclass

from msgspec.structs import replace

from playhead.formats.recording import Recording
from playhead.journal.entries import Sink
from playhead.journal.redaction import Redactor
from playhead.journal.scrub import Scrubber
from playhead.proxy.server import listen
from playhead.proxy.settings import Settings
from playhead.proxy.transports.stack import TransportStack
from playhead.replay.bindings import UpstreamBindings, hidden_keys, placeholders, trial_variables
from playhead.replay.comparator import RunComparator
from playhead.replay.live import LiveUpstreams
from playhead.replay.matching.matcher import Matcher
from playhead.replay.matching.normal_form import compile_ignores
from playhead.replay.mocks import MockRegistry
from playhead.replay.offline.network import Gateway, OfflineNetwork, offline_network
from playhead.replay.options import ANY_HOST, ReplayContext, ReplayOptions
from playhead.replay.player import Player
from playhead.replay.recordings import check_live_from, check_selection, find_task, with_recorded_rules
from playhead.replay.report import ReplayReport, ReplayResult
from playhead.replay.swap import with_usual_keys
from playhead.replay.transport import ReplayTransport
from playhead.replay.unrecorded_tools import UnrecordedTools
from playhead.replay.verdict import ForkJudge, has_model_calls, judge, upset, with_blocked_hosts, with_doubts
from playhead.schemas.events import Started
from playhead.schemas.settings import Rules
from playhead.session.environment import key_variable_names
from playhead.session.process import task_as_variable
from playhead.session.session import RunSession, SessionMode, SessionResult
from playhead.session.terminal import run_in_terminal


@dataclass(frozen=True)
class ActiveReplay:
    """A replay whose proxy is up, and what to start against it."""

    proxy: RunSession
    stage: ReplayTransport
    command: list[str]
    environment: dict[str, str]
    is_recorded: bool
    network: OfflineNetwork | None  # None if the command may reach any host


class AgentReplay:
    """Raises PlayheadError for what cannot or must not start. With an empty recording, it records afresh."""

    def __init__(self, recording: Recording, plan: ReplayOptions, surroundings: ReplayContext) -> None:
        self._recording = recording
        self._started = Started.among(recording.events)  # None for a run that came through `serve`
        self._plan = plan
        self._surroundings = surroundings
        self._ignores = compile_ignores(plan.ignore)
        self._matcher = Matcher(recording, self._ignores)
        tape = self._matcher.tape
        self.wiring = UpstreamBindings(plan, surroundings, tape.all, self._started)
        self.config = with_recorded_rules(self.wiring.config(), recording)
        self._targets = self.wiring.targets(self.config) if plan.live_start else {}
        self._task = task_as_variable(find_task(recording), plan.command)
        check_live_from(plan.live_from, len(tape.steps))
        check_selection(plan, tape.steps)
        exposure, rules = UnrecordedTools(tape, self.wiring.unled), self.config.rules or Rules()
        unsure = exposure.check_mocks(
            MockRegistry(plan.mocks).tools, rules if plan.live_start else Rules(), plan.allow_tools
        )
        exposure.check_live_tools(plan.live_tools)
        exposure.check_side_effects(rules, plan.allow_tools)
        if plan.live_start:
            exposure.check_cut_off_tools(rules, {*plan.allow_tools, *plan.live_tools, *MockRegistry(plan.mocks).tools})
        self._yardstick = RunComparator(tape.steps, self._ignores, rules, tape.forced_tools())
        self.warnings = exposure.warnings() + unsure + (exposure.live_warnings(rules) if plan.live_start else [])

    def play(self, journal: Sink | None) -> ReplayResult:
        """With a journal, the replay is recorded as a run of its own."""
        with self.playing(journal) as playing:
            ended = run_in_terminal(playing.command, playing.environment)
        outcome = playing.proxy.finish(ended.exit_code, ended.stderr, ended.was_interrupted)
        return ReplayResult(self.judge(playing, outcome), outcome.recording, was_interrupted=ended.was_interrupted)

    @contextlib.contextmanager
    def playing(
        self, journal: Sink | None, listener: socket.socket | None = None, gateway: Gateway | None = None
    ) -> Iterator[ActiveReplay]:
        """`listener` and `gateway` are for a caller whose clients outlive one replay."""
        plan, config, wiring, given = self._plan, self.config, self.wiring, self._surroundings.environment
        self._matcher.rewind()
        scrubber = Scrubber(wiring.secrets, Redactor.from_settings(config.redact))
        player = Player(self._matcher, scrubber, keep_ids=journal is None)
        stand_ins = placeholders(player.takes, self._started, given, wiring.dotenv.values)
        if not plan.live_start:
            stand_ins |= hidden_keys(wiring.provider_keys(), given, wiring.dotenv)
        # The Agents SDK exports its traces straight to OpenAI, whatever the base URL.
        environment = {**given, **stand_ins, "OPENAI_AGENTS_DISABLE_TRACING": "1", "PLAYHEAD_TASK": self._task}
        environment |= (trial := trial_variables(self._started))
        started = Started(
            [argument.replace("{input}", self._task) for argument in plan.command],
            variables=wiring.variables,
            keys=key_variable_names(environment),
            dotenv_keys=key_variable_names(wiring.dotenv.values),
            trial=trial,
            inherited_tags=self._started.route_tags if self._started else {},
            replay_of=self._recording.run if len(self._recording) else None,
        )
        with contextlib.ExitStack() as stack:
            network = None
            listener = listener or stack.enter_context(listen("127.0.0.1", 0))
            if not plan.live_start and ANY_HOST not in plan.allow_network:
                gateway = gateway or stack.enter_context(Gateway(given))
                closed_ports = wiring.real_ports() - {listener.getsockname()[1]}
                network = stack.enter_context(offline_network(gateway, plan.allow_network, closed_ports))
                environment |= network.variables(given)
            if plan.live_start:
                keyed_settings = with_usual_keys(config, wiring.environment)
                scrubber.learn(keyed_settings.keys.values())
                # The stack has the recording's tags, so that a route's data boundary holds in a fork too.
                layers = TransportStack(self._surroundings.home, wiring.environment, tags=started.route_tags)
                stack.enter_context(layers)
                live = LiveUpstreams(keyed_settings, wiring.live(), layers, self._targets)
                settings = layers.configure(config)
                mode = SessionMode.LIVE_REPLAY
            else:
                live = None
                settings = Settings.offline(config)
                mode = SessionMode.OFFLINE_REPLAY
            stage = ReplayTransport(plan, config, player, live)
            proxy = RunSession(settings, stage, journal, scrubber, mode=mode)
            stage.lost_hooks.hooks = proxy.hook_names
            pointed = stack.enter_context(proxy.serve_command(started, wiring.paths, environment, listener))
            yield ActiveReplay(proxy, stage, started.command, pointed, journal is not None, network)

    def judge(self, playing: ActiveReplay, outcome: SessionResult) -> ReplayReport:
        outcome = dataclasses.replace(outcome, complaints=[*playing.stage.complaints, *outcome.complaints])
        report = self._compare(playing, outcome)
        report = with_doubts(report, playing.stage.player, self.config.rules or Rules(), self._plan.allow_unverified)
        return with_blocked_hosts(report, playing.network.blocked_hosts() if playing.network else [])

    def _compare(self, playing: ActiveReplay, outcome: SessionResult) -> ReplayReport:
        stage, run = playing.stage, outcome.recording.run if playing.is_recorded else None
        is_in_touch = any(step.kind == "model" for step in stage.steps)
        report = judge(self._recording, stage.player, self._yardstick, outcome, run, is_in_touch)
        report = replace(
            report,
            steps=report.steps if all(step.source == "tape" for step in stage.steps) else stage.steps,
            unfired_mocks=stage.mocks.unfired(),
            notes=[*stage.notes, *stage.mocks.notes.values()],
        )
        if not stage.live:
            return report
        report = replace(report, model=self._plan.model, changes=list(stage.live.rewriter.changes))
        is_around = not is_in_touch and has_model_calls(stage.player.takes)
        if upset(report.misses, outcome) or is_around or not stage.steps:
            return report
        fork = ForkJudge(self._recording, self._plan, self.config, self._ignores)
        return fork.judge(report, outcome.recording, stage.live.rewriter)
