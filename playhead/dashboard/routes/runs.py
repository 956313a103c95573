"""One run, and what a person can do to it."""

from typing import Annotated

from fastapi import Query, Request, Response
from fastapi.responses import RedirectResponse

from playhead.analysis.error_path import beside_the_path
from playhead.analysis.transcript import Transcript
from playhead.dashboard import actions
from playhead.dashboard.routes.parameters import Form, Posted, RunName
from playhead.dashboard.services import Services
from playhead.dashboard.site import RouteRegistry
from playhead.dashboard.templating import segment
from playhead.dashboard.views.runs import command_behind, named_run, run_sheet, run_transcript
from playhead.replay.suites.bundle import bundle_of
from playhead.schemas.attention import Resolved, Stopped
from playhead.schemas.events import Scored, read_posted
from playhead.schemas.runs import Run, RunSummary
from playhead.store.handshakes import get_playable
from playhead.store.listing import RunFilter, list_runs

_MOST_REPLAYS = 5
_LONGEST_STRETCH = 100


def add_run_api(site: RouteRegistry, services: Services) -> None:
    recorder = services.recorder

    @site.get("/api/runs/{id:path}/transcript", "Runs")
    def transcript(
        id: RunName,
        start: Annotated[int, Query(description="The first turn, from 0.")] = 0,
        count: Annotated[int | None, Query(description="How many turns. Fewer are cut less.")] = None,
    ) -> Transcript:
        """Get a run as its page shows it: at each step, only what is new."""
        return run_transcript(recorder.current(), id, start, count)

    @site.get("/api/runs/{id:path}/test.zip", "Runs")
    def test(id: RunName) -> Response:
        """Download a run as a test: a zip of its tape and a suite with its case."""
        database = recorder.current()
        run = named_run(database, id)
        command = command_behind(database, run)
        name, data = bundle_of(get_playable(database, run.id), command, recorder.config.redact, services.environment)
        return Response(data, 200, {"content-disposition": f'attachment; filename="{name}"'}, "application/zip")

    @site.post("/api/runs/{id:path}/scores", "Runs", Scored)
    def score(id: RunName, body: Posted) -> RunSummary:
        """Score a run."""
        return actions.score(services, id, read_posted(body, Scored))

    @site.post("/api/runs/{id:path}/stop", "Runs", Stopped)
    def stop(id: RunName, body: Posted) -> RunSummary:
        """Cancel a run's calls, and refuse more."""
        return actions.stop(services, id, read_posted(body or b"{}", Stopped).note)

    @site.post("/api/runs/{id:path}/resolve", "Runs", Resolved)
    def resolve(id: RunName, body: Posted) -> RunSummary:
        """Note that a person has seen to a run."""
        said = read_posted(body, Resolved)
        return actions.resolve(services, id, said.note, said.resume)

    @site.get("/api/runs/{id:path}", "Runs")
    def run(id: RunName) -> Run:
        """Get a run, with its steps and findings."""
        return named_run(recorder.current(), id)


def add_run_pages(site: RouteRegistry, services: Services) -> None:
    recorder = services.recorder

    @site.router.get("/runs/{id:path}", include_in_schema=False)
    def page(request: Request, id: str) -> Response:
        database, twin = recorder.current(), f"/api/runs/{segment(id)}/transcript"
        sheet = run_sheet(database, id)
        return site.templates.page(
            request,
            "run.html",
            twin,
            sheet=sheet,
            steps={step.id: step for step in sheet.run.steps},
            others=beside_the_path(sheet.run),
            replays=list_runs(database, RunFilter(replay_of=sheet.run.id, limit=_MOST_REPLAYS)),
        )

    @site.private("GET", "runs/{id:path}")
    def stretch(request: Request, id: str, start: int, count: int) -> Response:
        """Some turns of a long run, which its page loads when they come into view."""
        view = run_transcript(recorder.current(), id, start, min(count, _LONGEST_STRETCH))
        return site.templates.page(request, "stretch.html", None, view=view)

    @site.router.post("/runs/{id:path}", include_in_schema=False)
    def act(id: str, form: Form) -> Response:
        run = segment(actions.press(services, id, form.get("action", ""), form.get("note", "")).id)
        places = {"failures": "/failures", "diff": f"/diff?b={run}"}
        return RedirectResponse(places.get(form.get("back", ""), f"/runs/{run}"), 303)
