"""Runs a command against a recording."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from playhead.journal.entries import Sink
from playhead.journal.environment import in_environment
from playhead.journal.scrub import Scrubber
from playhead.proxy.dotenv_file import find_dotenv
from playhead.proxy.private import run_behind_proxy
from playhead.proxy.variables import KEY_VARIABLE, SDKS, Redirection, keys_in, upstream_in
from playhead.replay.exposure import Exposure
from playhead.replay.matcher import Matcher
from playhead.replay.normal_form import compile_ignores
from playhead.replay.player import Player
from playhead.replay.services import flagged_paths, found_paths, recorded_paths, services_of
from playhead.replay.verdict import Report, judge
from playhead.schemas import own_headers
from playhead.schemas.config import Config, Rules, Upstream
from playhead.schemas.errors import PlayheadError
from playhead.schemas.exchange import header
from playhead.schemas.jsontext import encodable
from playhead.schemas.process import Started
from playhead.schemas.recording import Recording
from playhead.wire.apis import api_of
from playhead.wire.prompts import PromptReader

_PLACEHOLDER_KEY = "playhead-offline-replay"
# By SDK, the keys that it is used with. A group is left alone if any of it is set: SDKs complain about a second key.
_KEY_GROUPS = {name: [sdk.keys] for name, sdk in SDKS.items()}
_KEY_GROUPS["openai"] += [
    ("AZURE_OPENAI_API_KEY", "AZURE_OPENAI_AD_TOKEN"),
    *((f"{name}_API_KEY",) for name in ("DEEPSEEK", "DASHSCOPE", "OPENROUTER")),
]
_LONGEST_TASK = 100_000  # bytes; the system refuses to start a program with a much longer variable
_NOWHERE = "http://tape.invalid"


class OfflineReplay:
    def __init__(
        self,
        recording: Recording,
        command: Sequence[str],
        environment: Mapping[str, str],
        ignores: Sequence[str] = (),
        via: Sequence[str] = (),
    ) -> None:
        if not len(recording):
            raise PlayheadError(
                f"run {recording.run} has no calls, so a replay would prove nothing. Record it again, and check that "
                "the agent takes its base URL from the environment."
            )
        if any(call.response and header(call.response.headers, own_headers.MISS) for call, _ in recording.calls()):
            started = Started.among(recording.events)
            raise PlayheadError(
                f"run {recording.run} is a replay that missed, so it holds Playhead's refusal where a reply belongs. "
                f"Replay {f'run {started.replay_of}' if started and started.replay_of else 'the original run'} instead."
            )
        self._recording = recording
        self._matcher = Matcher(recording, compile_ignores(ignores))
        self._command = command
        self._environment = environment
        self._dotenv = find_dotenv(command, Path()).values
        recorded, services = Started.among(recording.events), services_of(self._matcher.takes)
        known = (
            recorded_paths(recorded.variables) if recorded else found_paths(services, {**self._dotenv, **environment})
        )
        self._variables = known | flagged_paths(via, services, known)
        # Under `run`, a command can have reached any other upstream only through PLAYHEAD_URL.
        led = set(services if recorded else map(upstream_in, self._variables.values()))
        self._unled = [name for name in services if name not in led]

    def prepare(self, config: Config, allowed: Collection[str]) -> list[str]:
        """Returns warnings of what will really run. Raises if that is a tool with side effects, and not `allowed`."""
        exposure, rules = Exposure(self._matcher.tape, self._unled), Rules()
        for take in self._matcher.takes:
            rules = take.exchange.rules.over(rules) if take.exchange.rules else rules
        exposure.check((config.rules or Rules()).over(rules), allowed)
        return exposure.warnings()

    def play(self, config: Config, journal: Sink | None) -> Report:
        """With a journal, the replay is recorded as a run of its own."""
        command, environment, dotenv, variables = self._command, self._environment, self._dotenv, self._variables
        recorded = Started.among(self._recording.events)
        names = Redirection.of({}).names | variables
        # Any name that the tape knows is an upstream, and none has an address.
        named = (
            *config.upstreams,
            *map(upstream_in, names.values()),
            *(t.exchange.upstream for t in self._matcher.takes),
        )
        config = replace(config, upstreams=dict.fromkeys(named, Upstream(_NOWHERE)))
        task = self._task()
        if len(task.encode()) > _LONGEST_TASK:
            if any("{input}" in argument for argument in command):
                raise PlayheadError(
                    "the run's first message is too long to pass as {input}. Have the agent read a file."
                )
            task = ""
        scrubber = Scrubber([*in_environment(environment), *in_environment(dotenv)])
        placeholders = self._placeholders(recorded, environment, dotenv)
        player = Player(self._matcher, config.proxy.max_body_bytes, scrubber, keep_ids=journal is None)
        started = Started(
            [argument.replace("{input}", task) for argument in command],
            variables=variables,
            keys=keys_in({**environment, **placeholders}),
            replay_of=self._recording.run,
        )
        # The Agents SDK exports its traces straight to OpenAI, whatever the base URL.
        offline = {**environment, **placeholders, "OPENAI_AGENTS_DISABLE_TRACING": "1"}
        outcome = run_behind_proxy(started, config, player, journal, names, offline | {"PLAYHEAD_TASK": task}, scrubber)
        run = outcome.recording.run if journal else None
        return judge(self._recording, self._matcher.takes, player.played, player.misses, outcome, run)

    def _placeholders(
        self, recorded: Started | None, environment: Mapping[str, str], dotenv: Mapping[str, str]
    ) -> dict[str, str]:
        """For the keys that the recorded command had, and few others: an agent may choose its provider by them."""
        group_of = {name: group for groups in _KEY_GROUPS.values() for group in groups for name in group}
        exported, in_file = (recorded.keys, recorded.dotenv_keys) if recorded else ([], [])
        # A placeholder would hide what .env still has, which a tool that runs again needs.
        names = [name for name in exported if name in group_of or name not in dotenv]
        names += [name for name in in_file if name not in dotenv]
        calls = [take.exchange for take in self._matcher.takes]
        used = {name for call in calls for name in (call.upstream, (api_of(call.request) or "").partition("-")[0])}
        for sdk, groups in _KEY_GROUPS.items():
            is_known = any(name in exported or name in in_file for group in groups for name in group)
            if not recorded or (sdk in used and not is_known):
                names += [group[0] for group in groups]
        unset = (name for name in names if not any(map(environment.get, group_of.get(name, (name,)))))
        return dict.fromkeys(filter(KEY_VARIABLE.fullmatch, unset), _PLACEHOLDER_KEY)

    def _task(self) -> str:
        reader = PromptReader()
        for take in self._matcher.takes:
            api = api_of(take.exchange.request)
            if api and api != "openai-embeddings" and (task := reader.read(api, take.exchange.request, take.body).task):
                return encodable(task).replace("\0", "")
        return ""
