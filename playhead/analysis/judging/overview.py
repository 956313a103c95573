"""What a run was, apart from how it went: its title, times, tags, models and totals."""

import itertools
import shlex
from datetime import UTC, datetime, timedelta

from playhead.analysis.judging.totals import Totals
from playhead.analysis.wording import address, step_name
from playhead.schemas.exchange import Event
from playhead.schemas.process import Exited, Started
from playhead.schemas.runs import RunSummary, Step

_MOST_LISTED = 50
_NEVER = datetime(1970, 1, 1, tzinfo=UTC)
_ONE_STEP = (
    "This run has one step. The stages of a chain share no history, so to see them as one run use `playhead run` "
    "or the x-playhead-run header."
)


class RunMetadata:
    def __init__(self, run: str) -> None:
        self.started: Started | None = None
        self.exited: Exited | None = None
        self._run = run
        self._span: tuple[datetime, datetime] | None = None
        self._first: Step | None = None  # the one that gives the title
        self._steps = self._model_calls = self._in_flight = 0
        self._is_labelled = False
        self._totals = Totals()
        self._tags: dict[str, str] = {}
        self._asked_models: dict[str, None] = {}
        self._hints: dict[str, None] = {}

    @property
    def is_live(self) -> bool:
        return bool(self._in_flight or (self.started and not self.exited))

    @property
    def is_a_replay(self) -> bool:
        return bool(self.started and self.started.replay_of)

    def note(self, event: Event, is_its_own: bool) -> None:
        """An event from outside, such as a score, does not make the run longer."""
        if is_its_own or not self._span:
            self._cover(event.time)
        self.started, self.exited = Started.of(event) or self.started, Exited.of(event) or self.exited

    def begin(self, step: Step, is_a_tool: bool = False, is_awaited: bool = True) -> None:
        """A tool's call is counted elsewhere, once. Only a step that is awaited gets an `end`."""
        self._steps += not is_a_tool
        self._in_flight += is_awaited
        self._model_calls += step.kind == "model"
        self._cover(step.started_at)
        self._tags |= step.tags
        self._is_labelled |= step.linked_by == "label"
        if not self._first or _title_rank(step) < _title_rank(self._first):
            self._first = step
        if step.requested_model:
            self._asked_models[step.requested_model] = None

    def end(self, step: Step) -> None:
        self._in_flight -= 1
        self._cover(step.ended_at)
        self._totals.add(step)
        self._hints |= dict.fromkeys(step.hints)

    def _cover(self, moment: datetime) -> None:
        self._span = (min(self._span[0], moment), max(self._span[1], moment)) if self._span else (moment, moment)

    def summary(self, tool_calls: int) -> RunSummary:
        """As if nothing went wrong. The tally adds how it went."""
        started, first = self.started, self._first
        begin, end = self._span or (_NEVER, _NEVER)
        is_alone = self._steps == self._model_calls == 1 and not (started or tool_calls or (first and first.linked_by))
        return RunSummary(
            id=self._run,
            title=self._title(),
            status="clean",
            started_at=begin,
            duration_ms=round((end - begin) / timedelta(milliseconds=1), 3),
            tags=self._tags | (started.tags if started else {}),
            labelled=self._is_labelled or started is not None,
            command=(started.command or None) if started else None,
            replay_of=started.replay_of if started else None,
            exit_code=self.exited.code if self.exited and not (started and not started.command) else None,
            step_count=self._steps + tool_calls,
            model_calls=self._model_calls,
            tool_calls=tool_calls,
            models=tuple(itertools.islice(self._totals.models or self._asked_models, _MOST_LISTED)),
            usage=self._totals.usage,
            cost_usd=self._totals.cost_usd,
            at_least=self._totals.floor,
            hints=(*itertools.islice(self._hints, _MOST_LISTED), *[_ONE_STEP] * is_alone),
        )

    def _title(self) -> str:
        first = self._first
        if first and first.task:
            return first.task
        if self.started and self.started.command:
            return shlex.join(self.started.command)[:500]
        if not first:
            return "(no calls)"
        return f"MCP server {first.upstream}" if first.rpc else step_name(first) if first.tool else address(first)[:500]


def _title_rank(step: Step) -> tuple[bool, bool, datetime]:
    return not step.task, step.api == "openai-embeddings", step.started_at
