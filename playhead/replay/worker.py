"""The process that `apart` starts. It reads a job from one file, and writes its answer to another."""

import logging
import os
import sys
from pathlib import Path

from playhead.proxy.command import check_command
from playhead.replay.agent.agent import AgentReplay
from playhead.replay.apart import WorkerReply, WorkerRequest, WorkerResult
from playhead.replay.plan import ReplayContext
from playhead.replay.recordings import paid_run
from playhead.replay.replaying import play, prepared, reason_to_keep, save
from playhead.replay.report import ReplayResult
from playhead.schemas import jsontext
from playhead.schemas.errors import PlayheadError
from playhead.schemas.recording import Recording
from playhead.schemas.tape_reader import read_tape


def _do(job: WorkerRequest) -> WorkerResult:
    surroundings = ReplayContext(os.environ, Path(job.config_file) if job.config_file else None, job.upstreams)
    if job.plan.command:
        check_command(job.plan.command, "")
    source = read_tape(Path(job.tape)) if job.tape else Recording("")
    replay = (prepared if job.tape else AgentReplay)(source, job.plan, surroundings)
    replayed = play(replay, surroundings, is_recorded=bool(job.plan.playhead))
    notes = _save(job, replayed, source)
    return WorkerResult(replayed.report, paid_run(replayed.recording, replay.config), [*replay.warnings, *notes])


def _save(job: WorkerRequest, replayed: ReplayResult, source: Recording) -> list[str]:
    if not job.save:
        return []
    if reason := reason_to_keep(Path(job.save), replayed, Path(job.tape) if job.tape else None):
        return [f"{job.save} is kept as it was, since {reason}"]
    return save(replayed.recording, Path(job.save), source, job.is_for_tests)


def _main() -> None:
    logging.basicConfig(format="playhead: %(message)s")
    asked, answered = map(Path, sys.argv[1:])
    try:
        answer = WorkerReply(_do(jsontext.decode(asked.read_bytes(), WorkerRequest)))
    except PlayheadError as error:
        answer = WorkerReply(refusal=str(error))
    answered.write_bytes(jsontext.dumps(answer))


if __name__ == "__main__":
    _main()
