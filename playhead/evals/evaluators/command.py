"""The evaluator that runs a command of the user's, in the same way as a check."""

from collections.abc import Mapping
from pathlib import Path

from playhead.evals.batch import BatchProcesses
from playhead.evals.evaluators.base import Evaluator
from playhead.evals.scorers import CommandScorer, Sample, ScoreResult
from playhead.journal.scrub import Scrubber
from playhead.schemas.errors import PlayheadError
from playhead.schemas.settings import EvaluatorSettings
from playhead.session.process import check_command


class CommandEvaluator(Evaluator):
    """Runs `command` once for each run."""

    def __init__(
        self, name: str, settings: EvaluatorSettings, environment: Mapping[str, str], scrubber: Scrubber
    ) -> None:
        super().__init__(name, settings)
        folder = Path(settings.cwd or "")
        program = settings.command[0]
        if "/" in program:
            program = str(folder.absolute() / program)
        check_command([program], "")

        self._processes = BatchProcesses(folder)
        self._scorer = CommandScorer(
            settings.command, environment, self._processes, scrubber, timeout_seconds=settings.timeout_seconds
        )

    async def score(self, sample: Sample) -> ScoreResult:
        try:
            return await self._scorer.score(sample)
        except PlayheadError as error:
            return ScoreResult.error(str(error))

    async def close(self) -> None:
        self._processes.stop()
