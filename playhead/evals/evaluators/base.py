"""What every kind of evaluator has in common."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from playhead.evals.scorers import Sample, ScoreResult
from playhead.schemas.runs import Usage
from playhead.schemas.settings import EvaluatorSettings


class JudgeEstimate(NamedTuple):
    """What it will take to judge one run. The costs are in US dollars, and are None if the model has no price."""

    model: str
    usage: Usage
    cost_usd: float | None
    most_usd: float | None
    """What a budget should reserve: a generous count of the input, and all the output that the request allows."""


class Evaluator(ABC):
    """A scorer that the settings define. It scores whatever it is given, so the caller chooses the runs.

    It can score many samples at once, but all on one event loop.
    """

    def __init__(self, name: str, settings: EvaluatorSettings) -> None:
        self.name = name
        self.settings = settings

    @abstractmethod
    async def score(self, sample: Sample) -> ScoreResult:
        """Score a sample from `Sample.of`. A broken evaluator raises nothing, and gives a result with no verdict."""

    def estimate(self, sample: Sample) -> JudgeEstimate | None:
        """Estimate the model call that `score` would make, or return None if it would make none."""
        return None

    @abstractmethod
    async def close(self) -> None:
        """End the evaluator's processes and connections."""
