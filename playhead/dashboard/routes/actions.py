"""The routes for what a person does to a run: score, stop, resolve or delete it. Each has a form too."""

import time
from collections.abc import Mapping
from typing import Annotated, TypeVar

import msgspec
from fastapi import Query, Request, Response
from fastapi.responses import RedirectResponse
from msgspec import Struct
from msgspec.structs import replace

from playhead.dashboard.permissions import check_permission
from playhead.dashboard.routes.runs import RunId, read_run, read_summary
from playhead.dashboard.routing import AppServices, FormFields, PostedBody, RouteRegistry
from playhead.dashboard.services import Services
from playhead.dashboard.templating import quote_segment, render_page
from playhead.recorder import audit, interventions
from playhead.recorder.deletion import Deletion, plan_deletion
from playhead.recorder.on_demand import delete_permanently
from playhead.schemas.callers import Permission
from playhead.schemas.errors import NotFoundError, PlayheadError
from playhead.schemas.events import NewScore, Resolved, ScoreRemoved, Stopped, parse_posted_body
from playhead.schemas.projects import project_of, run_id_in
from playhead.schemas.runs import Run, RunSummary, Score
from playhead.store.read import get_run

_STOP_WAIT_SECONDS = 1.0
_VERDICT_BY_ACTION = {"pass": True, "fail": False, "rate": None}

_Body = TypeVar("_Body", bound=Struct)

routes = RouteRegistry("Runs")


class ScoreReceipt(Struct, frozen=True):
    """What a caller who may not read runs gets for a score."""

    id: str
    """The run's id."""


@routes.post("/api/runs/{id:path}/scores", takes=NewScore, needs=Permission.SCORE)
def score(services: AppServices, id: RunId, body: PostedBody) -> RunSummary:
    """Score a run or one of its steps, as a person.

    The score replaces a person's earlier one with the same name and step. Returns the updated run, as the list of runs
    has it. A `send` key must give the run's whole label or id, and gets only the `id` back.
    """
    new = parse_posted_body(body, NewScore)
    if not services.caller.may(Permission.READ):
        # A prefix or `last` would reveal which runs there are.
        run = get_run(services.database(), run_id_in(services.caller.sends_to, id))
        _record_score(services, run, new)
        return ScoreReceipt(run.id)  # type: ignore[return-value]  # the annotation documents the usual body
    run = read_run(services.database(), id)
    _record_score(services, run, new)
    return read_summary(services, run.id)


@routes.post("/api/runs/{id:path}/scores/remove", takes=ScoreRemoved, status=200, needs=Permission.READ)
def remove_score(services: AppServices, id: RunId, body: PostedBody) -> RunSummary:
    """Remove a score from a run.

    If the score overruled an evaluator, the evaluator's score counts again. Only an admin can remove the score of an
    evaluator or a check. Returns the updated run, as the list of runs has it.
    """
    return _remove_score(services, id, parse_posted_body(body, ScoreRemoved))


@routes.post("/api/runs/{id:path}/stop", takes=Stopped)
def stop(services: AppServices, id: RunId, body: PostedBody) -> RunSummary:
    """Stop a run: cancel its calls, and refuse new ones.

    The body may be empty. Returns the updated run, as the list of runs has it.
    """
    order = parse_posted_body(body or b"{}", Stopped)
    return _stop_run(services, id, order.note)


@routes.post("/api/runs/{id:path}/resolve", takes=Resolved)
def resolve(services: AppServices, id: RunId, body: PostedBody) -> RunSummary:
    """Record that a person has dealt with a run.

    With `resume`, a stopped run may also continue. Returns the updated run, as the list of runs has it.
    """
    resolution = parse_posted_body(body, Resolved)
    return _resolve_run(services, id, resolution.note, resolution.resume)


@routes.delete("/api/runs/{id:path}")
def delete(
    services: AppServices,
    id: RunId,
    replays: Annotated[bool, Query(description="If true, also delete its replays, which copy its prompts.")] = False,
) -> Deletion:
    """Permanently delete a run, as `playhead delete` does.

    The calls in which a judge read the run are deleted with it, and its jobs are cancelled. The response may take some
    seconds, because Playhead waits until the run has left the disk.
    """
    _cancel_jobs(services, id)
    plan = _plan_deletion(services, id, replays)
    delete_permanently(services.recorder.home, services.recorder.config, plan.deleted, services.caller)
    return plan


@routes.unlisted("GET", "/delete", needs=Permission.MANAGE)
def confirm_deletion(request: Request, services: AppServices, run: str) -> Response:
    """Show what deleting a run would remove, and ask for confirmation."""
    summary = read_summary(services, run)
    return render_page(request, "delete.html", run=summary, plan=_plan_deletion(services, summary.id, False))


@routes.unlisted("POST", "/delete")
def submit_deletion(request: Request, services: AppServices, form: FormFields) -> Response:
    """Delete a run, and show what was deleted."""
    _cancel_jobs(services, form.get("run", ""))
    plan = _plan_deletion(services, form.get("run", ""), with_replays="replays" in form)
    is_off_disk = delete_permanently(services.recorder.home, services.recorder.config, plan.deleted, services.caller)
    return render_page(request, "delete.html", run=None, plan=plan, is_off_disk=is_off_disk)


def _cancel_jobs(services: Services, name: str) -> None:
    """Cancel the jobs that would go on sending a run to a model, or recording it, after it was deleted."""
    run_id = read_summary(services, name).id
    for job in services.jobs.newest_first():
        if run_id in (job.run, job.id):
            services.jobs.cancel(job.id)


def _plan_deletion(services: Services, name: str, with_replays: bool) -> Deletion:
    return plan_deletion(services.database(), [read_summary(services, name).id], with_replays)


@routes.unlisted("POST", "/runs/{id:path}", needs=Permission.READ)
def submit_form(services: AppServices, id: str, form: FormFields) -> Response:
    """Carry out the action of a button on a page, then return to that page. Each action checks the caller's role."""
    updated = _apply_action(services, id, form)
    run_segment = quote_segment(updated.id)
    pages = {"failures": "/failures", "diff": f"/diff?b={run_segment}"}
    run_page = f"/runs/{run_segment}"
    if anchor := form.get("anchor"):
        run_page += f"#{quote_segment(anchor)}"
    return RedirectResponse(pages.get(form.get("back", ""), run_page), 303)


def _apply_action(services: Services, name: str, form: dict[str, str]) -> RunSummary:
    action = form.get("action", "")
    is_about_scores = action in (*_VERDICT_BY_ACTION, "remove")
    check_permission(services.caller, Permission.SCORE if is_about_scores else Permission.MANAGE)
    if action == "stop":
        return _stop_run(services, name, form.get("note", ""))
    if action in ("resolve", "resume"):
        return _resolve_run(services, name, form.get("note", ""), resume=action == "resume")
    if action in _VERDICT_BY_ACTION:
        return _score_from_page(services, name, _parse_form({**form, "ok": _VERDICT_BY_ACTION[action]}, NewScore))
    if action == "remove":
        return _remove_score(services, name, _parse_form(form, ScoreRemoved))
    raise PlayheadError("the form names no action. Use one of its buttons.")


def _parse_form(fields: Mapping[str, object], body_type: type[_Body]) -> _Body:
    """Read a form's texts as the body that the API takes for the same action."""
    try:
        return msgspec.convert(fields, body_type, strict=False)
    except msgspec.ValidationError as error:
        raise PlayheadError(f"the form is not valid. {error}. Go back, and correct it.") from None


def _score_from_page(services: Services, name: str, new: NewScore) -> RunSummary:
    """Score a run as a button does. Unlike the API, it keeps what an empty field would otherwise erase."""
    run = read_run(services.database(), name)
    new = _keep_saved_fields(run, new)
    _record_score(services, run, new)
    is_verdict_on_run = new.name == "default" and new.step is None
    if new.ok and is_verdict_on_run:  # otherwise an evaluator would keep a run failed that a person has just passed
        for evaluator in run.overruled_by_pass:
            _record_score(services, run, NewScore(ok=True, name=evaluator, note=new.note))
    return read_summary(services, run.id)


def _keep_saved_fields(run: Run, new: NewScore) -> NewScore:
    """Fill a score's empty note and value from the score that it replaces, unless it reverses that score's verdict."""
    for saved in run.scores:
        if (saved.source, saved.name, saved.step) != ("person", new.name, new.step):
            continue
        if {saved.ok, new.ok} == {True, False}:
            return new
        if new.value is None and new.ok is not None:
            new = replace(new, value=saved.value)
        return replace(new, note=new.note.strip() or saved.note)
    return new


def _record_score(services: Services, run: Run, new: NewScore) -> None:
    scored = new.as_scored()
    if new.step is not None and new.step not in run.numbers:
        raise PlayheadError(f"run {run.id} has no step '{new.step[:100]}'. Give the `id` of one of its `steps`.")
    interventions.record_score(services.recorder.home, run.id, scored, services.recorder.config.redact, services.caller)


def _remove_score(services: Services, name: str, removal: ScoreRemoved) -> RunSummary:
    check_permission(services.caller, Permission.SCORE if removal.source == "person" else Permission.MANAGE)
    run = read_run(services.database(), name)
    if not any(_is_removed_by(existing, removal) for existing in run.scores):
        raise NotFoundError(
            f"run {run.id} has no such score. Give the `name`, `source` and `step` of one of its `scores`."
        )
    interventions.remove_score(
        services.recorder.home, run.id, removal, services.recorder.config.redact, services.caller
    )
    return read_summary(services, run.id)


def _is_removed_by(existing: Score, removal: ScoreRemoved) -> bool:
    if (existing.name, existing.source) != (removal.name, removal.source):
        return False
    return existing.source != "person" or existing.step == removal.step


def _stop_run(services: Services, name: str, note: str) -> RunSummary:
    job = services.jobs.find(name)
    if job and job.state == "running":  # a replay that this server is running
        services.jobs.cancel(name)
        audit.record(services.recorder.home, services.caller, "stop", job.id, project_of(job.id))
        return read_summary(services, name)

    summary = read_summary(services, name)
    if problem := interventions.why_it_cannot_stop(summary):
        raise PlayheadError(problem)
    interventions.stop_run(services.recorder.home, summary.id, note, services.recorder.config.redact, services.caller)

    # Give the proxies a moment to cancel the calls in flight, so that the response shows the run as stopped.
    deadline = time.monotonic() + _STOP_WAIT_SECONDS
    while True:
        summary = read_summary(services, summary.id)
        if summary.status != "running" or time.monotonic() >= deadline:
            return summary
        time.sleep(0.1)


def _resolve_run(services: Services, name: str, note: str, resume: bool) -> RunSummary:
    run_id = read_summary(services, name).id
    interventions.resolve(
        services.recorder.home, run_id, note, resume, services.recorder.config.redact, services.caller
    )
    return read_summary(services, run_id)
