"""Turns a stored run into a regression test, and finds out beforehand what the user must supply for it."""

from collections.abc import Iterator, Sequence

from playhead.dashboard.services import Services
from playhead.evals.suites.file import CaseExtras, build_test_zip
from playhead.evals.suites.needs import find_needs
from playhead.evals.why.fix_traffic import restore_traffic
from playhead.replay.fork import ForkRequested
from playhead.replay.matching.matcher import is_from_engine
from playhead.replay.recordings import check_playable, with_recorded_rules
from playhead.schemas.errors import NotFoundError
from playhead.schemas.runs import Run, RunSummary
from playhead.store.database import Database
from playhead.store.runs import get_summary
from playhead.store.versions import get_playable

_MAX_REPLAY_ANCESTORS = 20


def find_agent_run(database: Database, run_id: str) -> RunSummary:
    """Return the run in which the agent itself ran. For a replay that ran no command, that is its original."""
    summary = get_summary(database, run_id)
    for _ in range(_MAX_REPLAY_ANCESTORS):
        if summary.command or not summary.replay_of:
            break
        try:
            summary = get_summary(database, summary.replay_of)
        except NotFoundError:
            break
    return summary


class SavedTest:
    """A tape and a case for a stored run. The constructor raises PlayheadError if the run cannot be a test."""

    def __init__(self, services: Services, run: Run) -> None:
        database = services.database()
        self._services = services
        self._run = run
        self._recorded = get_playable(database, run.id)
        check_playable(self._recorded)

        agent_run = find_agent_run(database, run.id)
        self.command = agent_run.command or []
        """The agent's command, or nothing if it is not known."""
        self._tape = self._recorded
        original = self._recorded
        if agent_run.id != run.id:  # the engine made only model calls, but the agent will also call its tools
            original = get_playable(database, agent_run.id)
            config = with_recorded_rules(services.recorder.config, original)
            self._tape, _ = restore_traffic(self._recorded, original, config)
        self.needs = find_needs(self._tape, services.recorder.config, has_command=bool(self.command))

    def list_caveats(self) -> Iterator[str]:
        """Yield the reasons why the test may fail at first, or may pass without proving much."""
        run = self._run
        if run.status == "running":
            yield "The run is still going, so the tape may lack its last steps."
        if run.cause or run.shown_status == "unchecked":
            yield (
                "The test passes as long as the agent does the same again, even if that is wrong. "
                "Once you have fixed the agent, add `--update` to record the tape again with live calls."
            )
        if any(step.from_span and step.api for step in run.steps):
            yield (
                "The run came as OpenTelemetry spans, which lack the exact bytes that your agent would be answered "
                "with. Remove the suite's command, and run the test with `--model`."
            )
        if is_from_engine(self._recorded):
            yield from self._list_replay_caveats()

    def _list_replay_caveats(self) -> Iterator[str]:
        steps = self._run.steps
        requested = ForkRequested.find_latest(self._recorded.events)
        if requested and requested.request.has_edits:
            yield "This replay has your edits, so the test fails until your agent has them too."
            if requested.request.edits_prompt and any(step.replayed for step in steps):
                yield "Its first steps are from before the edits. Add `--update` once, to record them again."
        if any(step.simulated for step in steps):
            yield "A model made up some results or turns. Where your agent's differ, the test fails."
        if any(step.tool and step.tool.result is None for step in steps):
            yield "The replay ended at a tool call. If your agent goes on from there, the test fails."

    def build_zip(self, command: Sequence[str], allowed_tools: Sequence[str]) -> tuple[str, bytes]:
        """Return the name and the content of the download. What it still needs is in the suite's comments."""
        config = self._services.recorder.config
        needs = find_needs(self._tape, config, has_command=True, allowed=allowed_tools)
        keys = {"allow_tools": list(allowed_tools)} if allowed_tools else {}
        extras = CaseExtras([*needs.describe(), *self.list_caveats()], keys)
        return build_test_zip(self._tape, command or self.command, config.redact, self._services.environment, extras)
