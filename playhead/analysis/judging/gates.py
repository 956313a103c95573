"""What others say of a run: the agent's own gates, and scores."""

from playhead.analysis.judging.ledger import CHARACTERS_PER_STEP, FindingLog, KeyKind
from playhead.analysis.reading.tool_errors import error_line
from playhead.analysis.signatures import pattern_of, signature, steady
from playhead.analysis.wording import clipped, score_text
from playhead.schemas.runs import Finding, Gate, Score


class Gates:
    def __init__(self, ledger: FindingLog) -> None:
        self.all: list[Gate] = []
        self._ledger = ledger
        self._characters = 0
        self._streaks: dict[str, tuple[str, int]] = {}

    def __len__(self) -> int:
        """The size of the evidence in memory, counted in steps."""
        return self._characters // CHARACTERS_PER_STEP

    def add(self, gate: Gate, loop_count: int) -> None:
        self._characters += len(gate.evidence)
        self.all.append(gate)
        last, times = self._streaks.pop(gate.name, ("", 0))
        if gate.ok:
            self._ledger.succeed((KeyKind.GATE, gate.name), gate.step)
            return
        said = steady(gate.evidence)
        self._streaks[gate.name] = said, (times := times + 1 if said == last else 1)
        self._enter("gate_failed", gate, "failed")
        if times == loop_count:
            self._enter("repeated_error", gate, f"failed in the same way {times} times in a row")

    def _enter(self, kind: str, gate: Gate, what: str) -> None:
        line = error_line(gate.evidence) if gate.evidence.strip() else ""
        finding = Finding(
            kind=kind,
            class_="strategy",
            step=gate.step,
            gate=gate.name,
            message=f"the gate '{clipped(gate.name, 100)}' {what}" + (f": {clipped(line, 200)}" if line else ""),
            evidence=gate.evidence,
            signature=signature(kind, gate.name, pattern_of(line)),
        )
        self._ledger.enter(finding, gate.time, [(KeyKind.GATE, gate.name)])


def failed_score(score: Score) -> Finding:
    return Finding(
        kind="failed_score",
        class_="strategy",
        message=f"the run was scored as {score_text(score)}",
        evidence=score.note,
        signature=signature("failed_score", score.name, ""),
    )
