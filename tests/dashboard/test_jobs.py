"""The runner of the dashboard's background jobs."""

import pytest

from playhead.dashboard.jobs import (
    CostQuote,
    JobCancelledError,
    JobProgress,
    JobRunner,
    PaidWork,
    VisibleJobs,
    WorkResult,
)
from playhead.schemas.callers import OWNER
from playhead.schemas.errors import NotFoundError, PlayheadError
from support.http import PATIENCE, wait_for


class Scripted(PaidWork):
    kind = title = form = "scripted"
    run_id = request = identity = None

    def __init__(self, script, identity=None):
        self.script = script
        self.identity = identity

    def quote(self):
        return CostQuote(amount="$0", text="")

    def run(self, control):
        return self.script(control)


def wait_for_stop(control):
    control.report(JobProgress("halfway", 0.5))
    control.stop.wait(PATIENCE)
    raise JobCancelledError("stopped")


def raising(error):
    def script(control):
        raise error

    return script


@pytest.fixture
def runner():
    runner = JobRunner()
    yield runner
    runner.close()


def ended(runner, job):
    return wait_for(lambda: (found := runner.find(job.id)).state != "running" and found)


@pytest.mark.parametrize(
    ("script", "state", "result", "error"),
    [
        (lambda control: WorkResult(7), "done", 7, None),
        (lambda control: WorkResult(3, is_finished=False), "unfinished", 3, None),
        (raising(PlayheadError("no key")), "failed", None, "no key"),
        (raising(KeyError("x")), "failed", None, "Playhead had an unexpected error. The server's log has the details."),
    ],
)
def test_a_job_ends_with_its_result_or_its_error(runner, script, state, result, error):
    job = ended(runner, runner.start(Scripted(script)))
    assert (job.state, job.result, job.error, job.can_cancel) == (state, result, error, False)


def test_the_same_work_runs_once_at_a_time_and_can_start_again_once_cancelled(runner):
    first = runner.start(Scripted(wait_for_stop, "same"))
    assert runner.start(Scripted(wait_for_stop, "same")).id == first.id
    runner.cancel(first.id)
    cancelled = runner.find(first.id)
    assert (cancelled.state, cancelled.progress) == ("cancelled", JobProgress("halfway", 0.5))
    assert runner.start(Scripted(wait_for_stop, "same")).id != first.id


def test_only_four_jobs_run_and_closing_ends_them_all(runner):
    for _ in range(4):
        runner.start(Scripted(wait_for_stop))
    with pytest.raises(PlayheadError, match="4 jobs are running"):
        runner.start(Scripted(wait_for_stop))
    runner.close()
    assert [job.state for job in runner.newest_first()] == ["cancelled"] * 4
    with pytest.raises(PlayheadError, match="shutting down"):
        runner.start(Scripted(wait_for_stop))


def test_old_jobs_are_forgotten_but_never_a_running_one(runner, monkeypatch):
    monkeypatch.setattr("playhead.dashboard.jobs._MAX_ENDED", 2)
    running = runner.start(Scripted(wait_for_stop))
    first, second, third = (ended(runner, runner.start(Scripted(lambda control: WorkResult()))) for _ in range(3))
    assert [job.id for job in runner.newest_first()] == [third.id, second.id, running.id]
    with pytest.raises(NotFoundError, match="there is no job"):
        VisibleJobs(runner, OWNER).get(first.id)


def test_a_job_is_stopped_once_a_budget_is_spent_and_no_other_starts(monkeypatch):
    monkeypatch.setattr("playhead.dashboard.jobs._BUDGET_CHECK_SECONDS", 0.01)
    spent = {}
    jobs = VisibleJobs(JobRunner(), OWNER, spent.get)
    job = jobs.start(Scripted(wait_for_stop))
    spent["default"] = "the budget is spent."
    assert wait_for(lambda: jobs.get(job.id).error) == "the budget is spent."
    with pytest.raises(PlayheadError, match="the budget is spent"):
        jobs.start(Scripted(wait_for_stop))
