"""The list of experiments."""

from datetime import datetime

from msgspec import Struct
from msgspec.structs import replace

from playhead.replay.experiments.report import ExperimentReport, Verdict
from playhead.store.database import Database
from playhead.store.reports import get_report, list_reports


class VariantSummary(Struct, frozen=True):
    verdict: Verdict


class ExperimentSummary(Struct, frozen=True):
    id: str
    name: str
    description: str
    complete: bool
    baseline: str
    tasks: int
    planned: int
    trials: int
    spent_usd: float | None
    variants: dict[str, VariantSummary]
    time: datetime | None = None


class Experiments(Struct, frozen=True):
    experiments: list[ExperimentSummary]


class ExperimentPage(Struct, frozen=True):
    time: datetime
    experiment: ExperimentReport


def experiments_in(database: Database) -> Experiments:
    found = list_reports(database, ExperimentReport.KIND, ExperimentSummary)
    return Experiments([replace(summary, time=time) for time, summary in found])


def experiment_page(database: Database, id: str) -> ExperimentPage:
    return ExperimentPage(*get_report(database, ExperimentReport.KIND, id, ExperimentReport))
