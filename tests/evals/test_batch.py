import asyncio
import threading

import pytest

from playhead.evals.batch import JobAdmission, run_batch


def test_results_are_reported_as_they_end_and_returned_in_order():
    second_has_ended = asyncio.Event()
    reported = []

    async def run_job(name):
        if name == "first":
            await second_has_ended.wait()
        return name

    def report(name):
        reported.append(name)
        second_has_ended.set()

    assert run_batch(["first", "second"], run_job, concurrency=2, on_result=report) == ["first", "second"]
    assert reported == ["second", "first"]


def test_every_running_job_can_have_a_thread_and_no_more_jobs_run():
    concurrency = 40  # more than asyncio's own pool has threads
    barrier = threading.Barrier(concurrency, timeout=30)
    counts = []

    async def run_job(_):
        await asyncio.to_thread(barrier.wait)

    def admit(_, running):
        counts.append(len(running))
        return JobAdmission.START

    run_batch(range(2 * concurrency), run_job, concurrency=concurrency, admit=admit)
    assert max(counts) == concurrency


def test_admission_can_hold_a_job_back_and_end_the_batch():
    events = []

    async def run_job(number):
        events.append(f"start {number}")
        await asyncio.sleep(0.01)
        events.append(f"end {number}")
        return number

    def admit(number, running):
        if number == 2:
            return JobAdmission.STOP
        return JobAdmission.WAIT if running else JobAdmission.START

    assert run_batch(range(5), run_job, concurrency=4, admit=admit) == [0, 1]
    assert events == ["start 0", "end 0", "start 1", "end 1"]


def test_an_interruption_cancels_the_jobs_and_the_cleanup_frees_their_threads():
    released = threading.Event()
    events = []

    async def run_job(number):
        try:
            await asyncio.to_thread(released.wait, 30)
        finally:
            events.append(f"unwound {number}")

    def interrupt(_):
        raise KeyboardInterrupt

    async def cleanup():
        events.append("cleanup")
        released.set()

    with pytest.raises(KeyboardInterrupt):
        run_batch(range(5), run_job, concurrency=2, on_poll=interrupt, cleanup=cleanup)
    assert events == ["unwound 0", "unwound 1", "cleanup"]


def test_a_plain_function_runs_in_the_calling_thread_and_may_have_its_own_loop():
    def run_job(number):
        return threading.current_thread(), asyncio.run(asyncio.sleep(0, number))

    this_thread = threading.current_thread()
    assert run_batch(range(2), run_job) == [(this_thread, 0), (this_thread, 1)]
