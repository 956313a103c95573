"""A run as a conversation: at each step, only what is new."""

from collections import defaultdict
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from playhead.analysis.error_path import PLAIN_ERRORS
from playhead.analysis.headline import headline
from playhead.analysis.judging.attention import is_a_halt
from playhead.analysis.lines import SHORTEST_CLIP, cut_all
from playhead.analysis.outline import OutlineRow, outline
from playhead.analysis.rounds import Rounds
from playhead.analysis.turns import Turn, TurnBuilder
from playhead.schemas.process import Exited
from playhead.schemas.recording import Recording
from playhead.schemas.runs import Finding, Gate, Run

_PAGE_CHARACTERS = 600_000  # shared between the steps, so that a long run stays light
_LONGEST_CLIP = 20_000


class Transcript(Struct, frozen=True):
    run: Run  # without its steps
    turns: list[Turn]  # in the order of the run's tree
    numbers: dict[str, int]  # each step's `n` by its id
    stderr: str  # its end, for a run of a command
    headline: str


def transcript_of(run: Run, recording: Recording, rows: Sequence[OutlineRow] | None = None) -> Transcript:
    """`rows` are some of the run's outline. The recording then needs only the `calls_behind` them."""
    rows = list(outline(run)) if rows is None else rows
    clip = min(_LONGEST_CLIP, max(SHORTEST_CLIP, _PAGE_CHARACTERS // (2 * len(rows) + 1)))
    news, rounds = TurnBuilder(run, recording, clip), Rounds(run)
    bare = {row.step.id: news.turn(row.step) for row in sorted(rows, key=lambda row: row.step.n)}
    findings: defaultdict[str | None, list[Finding]] = defaultdict(list)
    gates: defaultdict[str | None, list[Gate]] = defaultdict(list)
    for finding in run.findings:
        findings[finding.step] += [finding] * (finding.kind not in PLAIN_ERRORS and not is_a_halt(finding))
    for gate in run.gates:
        gates[gate.step].append(gate)
    turns = [
        replace(
            bare[step.id],
            step=replace(step, tool=step.tool and replace(step.tool, result=None)),
            sent=cut_all(bare[step.id].sent, clip),
            received=cut_all(bare[step.id].received, clip),
            depth=depth,
            heading=heading,
            findings=findings[step.id],
            gates=gates[step.id],
            round=rounds.of(step),
        )
        for step, depth, heading in rows
    ]
    exited = Exited.among(recording.events)
    return Transcript(replace(run, steps=()), turns, run.numbers, exited.stderr if exited else "", headline(run))


def calls_behind(rows: Sequence[OutlineRow]) -> list[str]:
    steps = [row.step for row in rows if not row.step.tool]
    return sorted({id for step in steps for id in (step.id, step.retry_of or step.parent) if id})
