"""What every kind of replay asks of its recording first."""

from collections.abc import Sequence
from datetime import UTC, datetime
from fnmatch import fnmatchcase

from msgspec.structs import replace

from playhead.analysis.runs import read_run
from playhead.replay.plan import ReplayOptions
from playhead.schemas import own_headers
from playhead.schemas.apis import converses
from playhead.schemas.config import Config, Rules
from playhead.schemas.config_shape import nearest
from playhead.schemas.errors import PlayheadError
from playhead.schemas.exchange import header
from playhead.schemas.process import Started
from playhead.schemas.recording import Recording
from playhead.schemas.runs import Run, Step
from playhead.wire.apis import api_of
from playhead.wire.prompts import PromptReader

_LONG_AFTER = datetime.max.replace(year=9000, tzinfo=UTC)


def check_playable(recording: Recording) -> None:
    if not len(recording):
        raise PlayheadError(
            f"run {recording.run} has no calls, so a replay would prove nothing. Record it again, and check that "
            "the agent takes its base URL from the environment."
        )
    if has_missed(recording):
        started = Started.among(recording.events)
        raise PlayheadError(
            f"run {recording.run} is a replay that missed, so it holds Playhead's refusal where a reply belongs. "
            f"Replay {f'run {started.replay_of}' if started and started.replay_of else 'the original run'} instead."
        )


def has_missed(recording: Recording) -> bool:
    return any(call.response and header(call.response.headers, own_headers.MISS) for call, _ in recording.calls())


def with_recorded_rules(config: Config, recording: Recording) -> Config:
    """A replay is judged as its recording was, unless today's settings say otherwise."""
    rules = Rules()
    for call, _ in recording.calls():
        rules = call.rules.over(rules) if call.rules else rules
    rules = (config.rules or Rules()).over(rules)
    return replace(config, findings=rules.findings, tools=rules.tools)


def ended_run(recording: Recording, config: Config) -> Run:
    """With no tool call that still waits."""
    return read_run(recording, config, _LONG_AFTER)


def paid_run(recording: Recording, config: Config) -> Run:
    """As if no tape had answered, so that each call has the cost that it once had."""
    paid = Recording(recording.run)
    paid.events = recording.events
    for call, body in recording.calls():
        paid.add(replace(call, replayed=call.mocked), body)
    return ended_run(paid, config)


def check_step(n: int | str | None, last: int) -> None:
    if isinstance(n, int) and n > last + 1:
        raise PlayheadError(f"--live-from {n}: the recording's last step is {last}. `playhead show` numbers them.")


def check_selection(plan: ReplayOptions, steps: Sequence[Step]) -> None:
    models = (step for step in steps if converses(step.api))
    names = dict.fromkeys(name for step in models for name in (step.requested_model, step.model, step.module) if name)
    for pattern in plan.only:
        if steps and not any(fnmatchcase(name, pattern) for name in names):
            near = nearest(pattern, names, "models and modules")
            raise PlayheadError(f"--only {pattern}: the recording has no such model or module. {near}")


def first_message(recording: Recording) -> str:
    """The user's, which is the run's task."""
    reader = PromptReader()
    for call, body in recording.calls():
        if (
            (api := api_of(call.request))
            and api != "openai-embeddings"
            and (task := reader.read(api, call.request, body).task)
        ):
            return task
    return ""
