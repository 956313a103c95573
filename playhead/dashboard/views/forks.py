"""What a replay from a step can be asked to do."""

from msgspec import Struct

from playhead.analysis.reading.ways import destination
from playhead.dashboard.services import Services
from playhead.replay.from_here.fork import Fork, ForkCost, ForkRequest
from playhead.replay.from_here.offers import UpstreamOption, offers_of
from playhead.replay.from_here.opening import Texts, opening_at
from playhead.replay.plan import ReplayContext
from playhead.replay.recordings import check_playable
from playhead.schemas.errors import PlayheadError
from playhead.schemas.readings import exchange_of
from playhead.schemas.runs import RunSummary
from playhead.store import reading
from playhead.store.choices import served_models


class ReplayForm(Struct, frozen=True):
    run: RunSummary
    step: str
    n: int
    live_from: int  # the first step to be asked anew
    is_the_end: bool  # the run ends at this call; given a result, the model goes on from it instead
    recorded_model: str
    texts: Texts
    offers: list[UpstreamOption]
    cost: ForkCost | None  # with no change
    problem: str | None  # why the recorded model cannot be asked


class ForkPoint:
    def __init__(self, services: Services, step: str) -> None:
        database, self._services = services.recorder.current(), services
        self._run = reading.get_run(database, reading.stored_step(database, exchange_of(step)).run)
        self._recording = reading.get_recording(database, self._run.id, verify=False)
        check_playable(self._recording)
        self._opening = opening_at(self._run, self._recording, step)
        self._offers = offers_of(services.recorder.config, services.environment, served_models(database))

    def fork(self, wish: ForkRequest) -> Fork:
        recorder = self._services.recorder
        surroundings = ReplayContext({**self._services.environment, "PLAYHEAD_HOME": str(recorder.home.path)})
        return Fork(self._recording, self._opening, wish, surroundings, recorder.config, self._offers)

    def form(self) -> ReplayForm:
        opening, turn, cost, problem = self._opening, self._opening.turn, None, None
        try:
            cost = self.fork(ForkRequest()).cost()
        except PlayheadError as error:
            problem = str(error)
        return ReplayForm(
            self._run.summary(),
            opening.step.id,
            opening.step.n,
            turn.step.n,
            opening.goes_past_the_end,
            "/".join(filter(None, destination(turn.exchange, turn.step.requested_model))),
            opening.texts(),
            self._offers,
            cost,
            problem,
        )
