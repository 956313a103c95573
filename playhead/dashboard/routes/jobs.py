"""The routes that follow and cancel the server's jobs. Each kind of job has a route of its own that starts it."""

from collections.abc import Callable
from typing import Annotated

from fastapi import Path, Request, Response
from fastapi.responses import RedirectResponse
from msgspec import Struct

from playhead.dashboard.jobs import Job, PaidWork
from playhead.dashboard.routing import AppServices, RouteRegistry, json_response
from playhead.dashboard.templating import render_page
from playhead.schemas.errors import PlayheadError
from playhead.store.read import get_run
from playhead.store.runs import get_summaries, get_summary

routes = RouteRegistry("Jobs")

JobId = Annotated[str, Path(description="A job's id.")]


class JobList(Struct, frozen=True):
    """The server's jobs."""

    jobs: list[Job]
    """The running jobs and the last 100 that have ended, newest first."""


@routes.get("/api/jobs", stable=False)
def jobs(services: AppServices) -> JobList:
    """List the jobs that have started since the server did."""
    found = services.jobs.newest_first()
    summaries = get_summaries(services.database(), list({job.run for job in found if job.run}))
    stored = {None, *(summary.id for summary in summaries)}
    return JobList([job for job in found if job.run in stored])


@routes.get("/api/jobs/{id}", stable=False)
def job(services: AppServices, id: JobId) -> Job:
    """Get a job's progress, and then its result or its error."""
    found = services.jobs.get(id)
    if found.run:  # a result quotes its run, so it is not served once that is deleted
        get_summary(services.database(), found.run)
    return found


@routes.post("/api/jobs/{id}/cancel", takes=None, status=200, stable=False)
def cancel(services: AppServices, id: JobId) -> Job:
    """Cancel a job.

    A comparison, a proof and a fix keep the replays that have ended. To resume, post the job's `request` again.
    """
    services.jobs.cancel(id)
    return job(services, id)


@routes.unlisted("GET", "/jobs/{id}")
def job_page(request: Request, services: AppServices, id: str) -> Response:
    found = services.jobs.get(id)
    if found.kind == "replay":
        return RedirectResponse(f"/diff?b={found.id}", 303)
    run = get_run(services.database(), found.run) if found.run else None
    return render_page(request, "job.html", f"/api/jobs/{found.id}", job=found, run=run)


@routes.unlisted("POST", "/jobs/{id}")
def submit_cancel(services: AppServices, id: str) -> Response:
    """Carry out the Cancel button of a job's page, then return to that page."""
    return RedirectResponse(f"/jobs/{cancel(services, id).id}", 303)


def quote_response(prepare: Callable[[], PaidWork]) -> Response:
    """Answer a form's request for an estimate. A form is often invalid while it is filled in, so that is no error."""
    try:
        return json_response(prepare().quote())
    except PlayheadError as error:
        return json_response({"problem": str(error)})
