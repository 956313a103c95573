"""What a form on a page and its twin in the API both do. Each returns the run as it then stands."""

import time

from playhead.dashboard.services import Services
from playhead.dashboard.views.runs import run_id
from playhead.recorder import interventions
from playhead.recorder.on_demand import record_score
from playhead.schemas import jsontext
from playhead.schemas.errors import PlayheadError
from playhead.schemas.events import Scored, read_posted
from playhead.schemas.runs import RunSummary
from playhead.store.listing import summary_of

_CANCEL_SECONDS = 1.0  # for the proxies to end its calls in flight


def press(services: Services, name: str, button: str, note: str) -> RunSummary:
    if button == "stop":
        return stop(services, name, note)
    if button in ("resolve", "resume"):
        return resolve(services, name, note, resume=button == "resume")
    if button in ("pass", "fail"):
        return score(services, name, read_posted(jsontext.dumps({"ok": button == "pass", "note": note}), Scored))
    raise PlayheadError("the form names no action. Use one of its buttons.")


def stop(services: Services, name: str, note: str) -> RunSummary:
    if services.replays.original_of(name):
        services.replays.stop(name)
        return _named(services, name)
    run = _named(services, name)
    if why := interventions.why_it_cannot_stop(run):
        raise PlayheadError(why)
    interventions.stop_run(services.recorder.home, run.id, note, services.recorder.config.redact)
    deadline = time.monotonic() + _CANCEL_SECONDS
    while (run := _named(services, run.id)).status == "running" and time.monotonic() < deadline:
        time.sleep(0.1)
    return run


def resolve(services: Services, name: str, note: str, resume: bool) -> RunSummary:
    id = _named(services, name).id
    interventions.resolve(services.recorder.home, id, note, resume, services.recorder.config.redact)
    return _named(services, id)


def score(services: Services, name: str, said: Scored) -> RunSummary:
    id = _named(services, name).id
    record_score(services.recorder.home, id, said, services.recorder.config.redact)
    return _named(services, id)


def _named(services: Services, name: str) -> RunSummary:
    database = services.recorder.current()
    return summary_of(database, run_id(database, name))
