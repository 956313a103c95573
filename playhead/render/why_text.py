"""What `playhead why` prints in the terminal: an answer, groups of failures, and what a judge or a proof will cost."""

import shlex
from collections.abc import Iterator

from playhead.analysis.formatting import format_cost, format_count, format_list
from playhead.evals.why.proof import Proof, ProofEstimate
from playhead.render.cost_text import format_expected_cost
from playhead.render.terminal import Field, format_fields, format_table, wrap_text
from playhead.replay.engine.costs import CostEstimate
from playhead.schemas.why import Basis, Explanation, FailureGroups

_LABEL_WIDTH = 8
_MAX_LISTED_RUNS = 3
_BASES: dict[Basis, str] = {
    "error": "an error that the run never recovered from",
    "contrast": "a contrast with passing runs, which is no proof",
    "judge": "an opinion, which is no proof",
    "replay": "replays",
}


def format_explanation(answer: Explanation, proof: Proof | None = None) -> str:
    """Format an answer: its summary, then what it rests on, then what to do next."""
    lines = format_fields(_answer_fields(answer, proof), label_width=_LABEL_WIDTH, wrap=True)
    return "\n".join([wrap_text(answer.summary), *lines])


def _answer_fields(answer: Explanation, proof: Proof | None) -> Iterator[Field]:
    if answer.basis:
        simulation = ", with simulated steps" if answer.simulated else ""
        yield "basis", _BASES[answer.basis] + simulation
    for fact in answer.evidence:
        if fact.text != answer.summary:
            yield "evidence", fact.text
        if fact.quote:
            yield "quote", f"“{fact.quote}”"
    if passing_runs := _find_passing_runs(answer):
        yield "passed", _format_runs(passing_runs)
    if proof:
        replays = format_count(proof.replays, "replay")
        yield "spent", f"{proof.spending.text}, on {replays} with {format_count(proof.calls, 'model call')}"
    for advice in answer.advice:
        yield "next", advice
    if answer.names_a_cause:
        yield "fix", f"playhead why {shlex.quote(answer.run)} --replace OLD=NEW, or --describe, --system or --model"


def _find_passing_runs(answer: Explanation) -> list[str]:
    """Return the ids of the runs that the failed run was compared with."""
    contrasts = [fact for fact in answer.evidence if fact.basis == "contrast"]
    return list(dict.fromkeys(run for fact in contrasts for run in fact.runs))


def _format_runs(runs: list[str]) -> str:
    listed = runs[:_MAX_LISTED_RUNS]
    if len(runs) > len(listed):
        listed.append(f"{len(runs) - len(listed)} more")
    return format_list(listed)


def format_failure_groups(failures: FailureGroups) -> str:
    """Format the groups as a table, largest first, and say how to look into them."""
    if not failures.groups:
        return "No failed run matches."
    rows = [[f"{group.count:,}", group.signature, group.runs[0], group.message] for group in failures.groups]
    lines = [format_table([["RUNS", "CAUSE", "LATEST", "WHAT DECIDED IT"], *rows]), ""]

    unexplained = sum(group.count for group in failures.groups if not group.is_explained)
    total = f"{format_count(failures.failed, 'run')} failed."
    if unexplained:
        total += f" For {unexplained:,} of them, only the failing score is known."
    if failures.pending:
        total += f" Playhead has yet to explain {failures.pending:,}, which may change their group."
    if failures.shortened:
        total += " To see the smaller groups, raise --limit."
    largest = failures.groups[0]
    lines.append(total)
    lines.append(f"To list a group's runs: playhead runs --cause {largest.signature}")
    lines.append(f"To see the evidence: playhead why {shlex.quote(largest.runs[0])}")
    return "\n".join(lines)


def format_judge_estimate(estimate: CostEstimate) -> str:
    """Say what asking the judge is likely to cost."""
    return f"The judge reads about {estimate.input_tokens:,} tokens. {format_expected_cost(estimate, budget=None)}"


def format_proof_estimate(estimate: ProofEstimate, budget: float | None) -> str:
    """Say what a proof is likely to take, and what it takes at most."""
    replays = format_count(estimate.replays, "replay")
    calls = format_count(estimate.expected.calls, "call")
    sentences = [f"The proof takes about {replays} with {calls}, scored by {estimate.scored_by}."]
    if estimate.resumed:
        sentences.append(f"Already done: {estimate.resumed:,}. Use --fresh to start over.")
    sentences.append(format_expected_cost(estimate.expected, budget))

    limit = f"It stops after {format_count(estimate.max_replays, 'replay')}"
    if budget is not None:
        limit += f", or at the budget of {format_cost(budget)}"
    elif estimate.at_most.cost_usd is not None:
        limit += f", which could cost {format_cost(estimate.at_most.cost_usd)}"
    return " ".join([*sentences, f"{limit}."])
