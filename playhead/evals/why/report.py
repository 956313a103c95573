"""What `playhead why --json` prints."""

from typing import Self

from msgspec import Struct
from msgspec.structs import asdict

from playhead.evals.why.fix import FixEstimate
from playhead.evals.why.fix_report import FixReport
from playhead.evals.why.proof import Proof, ProofEstimate
from playhead.replay.engine.costs import CostEstimate
from playhead.schemas.why import Explanation


class WhyReport(Explanation, frozen=True, kw_only=True):
    """The answer, with the proof or the trial of a fix that the command made."""

    proof: Proof | None = None
    """The result of `--prove`."""
    fix: FixReport | None = None
    """The result of trying a change."""

    @classmethod
    def of(cls, answer: Explanation, proof: Proof | None, fix: FixReport | None) -> Self:
        return cls(**asdict(answer), proof=proof, fix=fix)


class WhyEstimate(Struct, frozen=True, kw_only=True):
    """What `--dry-run` expects each part to cost. A part that was not asked for is null."""

    judge: CostEstimate | None = None
    """The judge's call."""
    proof: ProofEstimate | None = None
    """The replays of `--prove`."""
    fix: FixEstimate | None = None
    """The replays that try a change."""
