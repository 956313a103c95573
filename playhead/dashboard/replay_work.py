"""Prepares a replay from a stored step, with the server's settings and keys, and runs it as a job."""

import asyncio
from collections.abc import Sequence

from playhead.analysis.reading.responses import final_destination
from playhead.dashboard.jobs import CostQuote, JobCancelledError, JobControl, PaidWork, WorkResult
from playhead.dashboard.services import Services
from playhead.dashboard.templating import quote_segment
from playhead.formats.recording import Recording
from playhead.journal.writer import JournalWriter
from playhead.replay.fork import Fork, ForkRequest, ForkRequested, find_fork_start, list_upstream_options
from playhead.replay.options import ReplayContext, Simulated
from playhead.replay.recordings import check_playable
from playhead.replay.run import store_event, store_report
from playhead.replay.verdict import verdict
from playhead.schemas.exchange import now
from playhead.schemas.runs import Run
from playhead.store.runs import get_served_models
from playhead.store.tool_examples import find_tool_examples

_POLL_SECONDS = 0.05


def build_context(services: Services, recordings: Sequence[Recording], simulate: Sequence[Simulated]) -> ReplayContext:
    """Return the context for replays of some recordings. A simulator of tools gets real results from other runs."""
    if "tools" not in simulate:
        return services.replay_context()
    return services.replay_context(find_tool_examples(services.database(), recordings))


class ForkPoint:
    """A stored step from which a replay can start."""

    def __init__(self, services: Services, run: Run, recording: Recording, step_id: str) -> None:
        check_playable(recording)
        self.services = services
        self.run = run
        self.recording = recording
        self.start = find_fork_start(run, recording, step_id)
        served_models = get_served_models(services.database())
        self.upstreams = list_upstream_options(services.recorder.config, services.environment, served_models)

    @property
    def recorded_model(self) -> str:
        """The model that answered at this step, as `UPSTREAM/MODEL`."""
        turn = self.start.turn
        return "/".join(filter(None, final_destination(turn.exchange, turn.step.requested_model)))

    def prepare(self, request: ForkRequest, context: ReplayContext) -> Fork:
        """Check a request's models, keys and edits, and prepare its replay. Nothing is sent yet."""
        return Fork(self.recording, self.start, request, context, self.services.recorder.config, self.upstreams)


class ReplayWork(PaidWork):
    """One replay from a step. Its new run gets the job's id."""

    kind = "replay"
    request: ForkRequest

    def __init__(self, point: ForkPoint, request: ForkRequest) -> None:
        self.title = f"Replay from step {point.start.step.n}"
        self.run_id = point.run.id
        self.request = request
        self.form = f"/steps/{quote_segment(point.start.step.id)}/replay"
        self._home = point.services.recorder.home
        self.fork = point.prepare(request, build_context(point.services, [point.recording], request.simulate))

    def quote(self) -> CostQuote:
        cost = self.fork.cost()
        return CostQuote(amount=cost.amount, text=cost.text)

    def run(self, control: JobControl) -> WorkResult:
        asyncio.run(self._replay_until_stopped(control))
        return WorkResult()

    async def _replay_until_stopped(self, control: JobControl) -> None:
        replay = asyncio.create_task(self._replay(control.id))
        while not replay.done():
            await asyncio.wait([replay], timeout=_POLL_SECONDS)
            if control.stop.is_set() and replay.cancel():
                await asyncio.wait([replay])
                raise JobCancelledError("the replay was stopped.")
        await replay

    async def _replay(self, run_id: str) -> None:
        agent = self.fork.agent
        with JournalWriter(self._home, agent.config.journal.max_bytes) as journal:
            result = await agent.replay_async(journal, run_id, max_calls=self.fork.max_calls)
            store_event(journal, ForkRequested(self.request).as_event(run_id, now()), agent.config)
            store_report(journal, verdict(result), agent.config)
