"""The routes for why a run failed: the free answer, and the jobs that pay for better evidence or try a fix."""

import contextlib
from typing import Annotated, Literal

from fastapi import Path, Request, Response
from msgspec import Struct

from playhead.dashboard.jobs import Job, PaidWork
from playhead.dashboard.routes.jobs import quote_response
from playhead.dashboard.routes.runs import RunId, read_run, resolve_run_id
from playhead.dashboard.routing import AppServices, PostedBody, RouteRegistry, zip_response
from playhead.dashboard.services import Services
from playhead.dashboard.templating import render_page
from playhead.dashboard.why_work import (
    FailedRun,
    FixRequest,
    FixResult,
    FixWork,
    JudgeRequest,
    JudgeWork,
    ProofRequest,
    ProofWork,
    build_fix_test,
)
from playhead.evals.why.criteria import choose_criteria
from playhead.replay.fork import EditableTexts, UpstreamOption
from playhead.schemas.callers import Permission
from playhead.schemas.errors import NotFoundError, PlayheadError
from playhead.schemas.events import parse_posted_body
from playhead.schemas.runs import Run
from playhead.schemas.why import Explanation
from playhead.store.why import explain_run

routes = RouteRegistry("Why a run failed")

_WorkKind = Literal["judge", "proof", "fix"]


@routes.get("/api/runs/{id:path}/why")
def why(services: AppServices, id: RunId) -> Explanation:
    """Get the step that decided a run's failure, and the evidence for it.

    This never calls a model. The answer comes from the run's errors, from passing runs of the same task, or from a
    proof or a judge's opinion that was stored earlier.
    """
    database = services.database()
    return explain_run(database, resolve_run_id(database, id))


@routes.private("GET", "runs/{id:path}/why")
def why_section(request: Request, services: AppServices, id: str) -> Response:
    """Render the answer for a long run, whose page does not wait for it."""
    database = services.database()
    run = read_run(database, id)
    return render_page(request, "why_section.html", run=run, explanation=explain_run(database, run.id))


@routes.post("/api/runs/{id:path}/why/judge", takes=JudgeRequest, status=202, stable=False)
def ask_judge(services: AppServices, id: RunId, body: PostedBody) -> Job:
    """Start a job that asks a model why a run failed.

    The job's result has the judge's `explanation`, and `spent_usd`. Playhead stores the opinion with the run.
    """
    return services.jobs.start(_prepare(services, id, "judge", body))


@routes.post("/api/runs/{id:path}/why/proof", takes=ProofRequest, status=202, stable=False)
def prove(services: AppServices, id: RunId, body: PostedBody) -> Job:
    """Start a job that finds a failure's deciding step by replay.

    The replays call the recorded model with the server's API key, and run no tool. The job's result has the
    `explanation`, and `spent_usd`. Playhead stores a finished proof with the run.
    """
    return services.jobs.start(_prepare(services, id, "proof", body))


@routes.post("/api/runs/{id:path}/why/fix", takes=FixRequest, status=202, stable=False)
def try_fix(services: AppServices, id: RunId, body: PostedBody) -> Job:
    """Start a job that tries a change from a failure's deciding step.

    The job's result has a `report` with the pass rates `before` and `after` the change, and the `similar` runs that
    had passed.
    """
    return services.jobs.start(_prepare(services, id, "fix", body))


@routes.get("/api/jobs/{id}/test.zip", stable=False)
def fix_test(services: AppServices, id: Annotated[str, Path(description="The id of a `fix` job.")]) -> Response:
    """Download a replay that passed with a change as a regression test.

    The test fails until your agent has the change.
    """
    result = services.jobs.get(id).result
    if not isinstance(result, FixResult):
        raise NotFoundError(f"job {id} has no test. Only the trial of a fix has one, once it has ended.")
    return zip_response(*build_fix_test(services, result).build_zip())


@routes.private("POST", "runs/{id:path}/why/{kind}")
def estimate(services: AppServices, id: str, kind: _WorkKind, body: PostedBody) -> Response:
    """Return the likely cost of a job, without calling any model."""
    return quote_response(lambda: _prepare(services, id, kind, body))


def _prepare(services: Services, name: str, kind: _WorkKind, body: bytes) -> PaidWork:
    failed = FailedRun(services, read_run(services.database(), name))
    body = body or b"{}"
    match kind:
        case "judge":
            return JudgeWork(failed, parse_posted_body(body, JudgeRequest))
        case "proof":
            return ProofWork(failed, parse_posted_body(body, ProofRequest))
        case "fix":
            return FixWork(failed, parse_posted_body(body, FixRequest))


class WhyForm(Struct, frozen=True, kw_only=True):
    """What the forms for a judge, a proof and a fix show."""

    run: Run
    explanation: Explanation
    from_step: int
    """The number of the model call from which a change is tried."""
    recorded_model: str
    texts: EditableTexts
    offers: list[UpstreamOption]
    scored_by: str | None
    """What scores the replays by default, in words. None if no evaluator from the settings has failed the run."""
    evaluators: list[str]
    defaults: ProofRequest | FixRequest


@routes.unlisted("GET", "/runs/{id:path}/why/{kind}", needs=Permission.MANAGE)
def form_page(request: Request, services: AppServices, id: str, kind: _WorkKind) -> Response:
    failed = FailedRun(services, read_run(services.database(), id))
    point = failed.fork_point(failed.explanation)
    config = services.recorder.config
    scored_by = None
    with contextlib.suppress(PlayheadError):
        scored_by = choose_criteria(failed.recording, config, check=(), evaluators=(), has_command=False).describe()

    view = WhyForm(
        run=failed.run,
        explanation=failed.explanation,
        from_step=point.start.turn.step.n,
        recorded_model=point.recorded_model,
        texts=point.start.texts(),
        offers=point.upstreams,
        scored_by=scored_by,
        evaluators=list(config.evaluators),
        defaults=FixRequest() if kind == "fix" else ProofRequest(),
    )
    return render_page(request, "why_form.html", view=view, kind=kind)
