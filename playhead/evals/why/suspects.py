"""Asks a judge which steps may have decided a failure, and keeps only the suspects that the run bears out.

A suspect is dropped if its quote is not in that very step, or if it is an error that the run recovered from. A missing
call is dropped if its quote is not in the run, or if the agent had no such tool. What is left is still an opinion.
"""

import asyncio
from collections.abc import Sequence
from typing import NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from playhead.analysis.formatting import format_call, format_cost, shorten
from playhead.evals.evaluators.judge import prepare_judging
from playhead.evals.evaluators.passages import (
    Passage,
    offered_tools,
    present_run,
    read_passages,
    verified_quotes,
)
from playhead.evals.scorers import Sample
from playhead.formats.recording import Recording
from playhead.journal.entries import Sink
from playhead.journal.writer import JournalWriter
from playhead.replay.engine.costs import CallEstimate, CostEstimate, sum_estimates
from playhead.replay.engine.engine import live_config
from playhead.replay.options import ReplayContext
from playhead.replay.recordings import apply_redaction, read_ended_run, with_recorded_rules
from playhead.replay.side_model import SideAnswer, SideModel
from playhead.replay.side_replies import find_json_text
from playhead.schemas import jsontext
from playhead.schemas.errors import PlayheadError
from playhead.schemas.runs import Run
from playhead.schemas.steps import Step
from playhead.schemas.why import Evidence, Explanation
from playhead.wire.neutral import JsonFormat
from playhead.wire.providers.registry import DEFAULT_API, is_conversational

JUDGE_NAME = "why"
"""The name under which the judge's calls are recorded."""

_MAX_SUSPECTS = 3
_MAX_PROPOSALS = 10  # of an answer that has more than were asked for
_MAX_REASON_LENGTH = 300

_TASK = """\
You find out why a recorded run of an AI agent failed. Name the step that decided the failure: the first one that the \
agent got wrong and never put right. An error that the agent recovered from did not decide it, and neither did a step \
that only reports an earlier mistake. If the agent failed by leaving out a call, name the tool that it should have \
called. If the run shows no mistake, name nothing."""

_REPLY = f"""\
Reply with one JSON object whose field "suspects" lists at most {_MAX_SUSPECTS} suspects, the likeliest first. Each \
has these fields:
- "reason": one sentence that says what was wrong.
- "step": the number of the step, or 0 for a missing call.
- "missing_tool": for a missing call, the tool's name, and otherwise "".
- "quote": a short passage copied exactly from that step, but not from a system prompt or a tool's description. For a \
missing call, copy the passage of the run that called for it."""

_SUSPECT_SCHEMA = {
    "type": "object",
    "properties": {
        "reason": {"type": "string"},
        "step": {"type": "integer"},
        "missing_tool": {"type": "string"},
        "quote": {"type": "string"},
    },
    "required": ["reason", "step", "missing_tool", "quote"],
    "additionalProperties": False,
}
_ANSWER_FORMAT = JsonFormat(
    {
        "type": "object",
        "properties": {"suspects": {"type": "array", "items": _SUSPECT_SCHEMA}},
        "required": ["suspects"],
        "additionalProperties": False,
    },
    name="suspects",
    strict=True,
)
_ADVICE_TO_PROVE = "This is only an opinion. Add --prove to test it with replays."
_ADVICE_WITHOUT_SUSPECT = "Add --prove to search with replays, or name a stronger model with --judge."


class _Proposal(Struct, frozen=True):
    """A suspect as the judge wrote it, with defaults for a server that does not enforce the format."""

    reason: str = ""
    step: int | None = None
    missing_tool: str | None = None
    quote: str | None = None


def _parse_proposals(reply: str) -> tuple[_Proposal, ...] | None:
    """Read the suspects in a reply. A judge may leave out the object around the list, or the list around one."""
    value = jsontext.loads_or_none(find_json_text(reply) or "")
    if isinstance(value, dict):
        value = [value] if "quote" in value else value.get("suspects")
    try:
        return msgspec.convert(value, tuple[_Proposal, ...], strict=False)
    except msgspec.ValidationError:
        return None


class _Suspect(NamedTuple):
    """A proposal that the run bears out."""

    claim: str
    """What the judge holds, as the end of a sentence."""
    quote: str
    step: str | None = None
    missing_tool: str | None = None


class _RejectedProposalError(Exception):
    """The run does not bear a proposal out. The message says why."""


class JudgeOpinion(NamedTuple):
    """What came of asking a judge."""

    explanation: Explanation
    """The judge's own answer. Its `basis` is `judge` only if a suspect is left."""
    cost_usd: float | None
    """What the call cost, or None if that is unknown."""
    failure: str | None = None
    """Why the judge gave no usable answer, if it gave none."""


class SuspectFinder:
    """Asks `model` for the suspects of one run. `budget` is in US dollars.

    The constructor sends nothing. It raises PlayheadError if the model is unknown, or the run may not be sent to it.
    """

    def __init__(self, recording: Recording, model: str, context: ReplayContext, budget: float | None = None) -> None:
        self._label = model
        self._context = context
        self._budget = budget
        self._config = with_recorded_rules(live_config(context), recording)

        redacted = apply_redaction(recording, self._config.redact)
        self._run = replace(read_ended_run(redacted, self._config), id=recording.run)
        try:
            self._model = self._create_model(None)  # it only estimates, and so needs no journal
        except PlayheadError as error:
            raise PlayheadError(f"--judge: {error}") from None

        sample = Sample.of(redacted, self._config, source=recording)
        self._passages = read_passages(sample)
        self._tool_names = {tool.name for _, tool in offered_tools(self._run, redacted)}
        self._tool_names |= {step.tool.name for step in self._run.steps if step.tool}

        shown = [*self._passages, *_describe_failure(self._run)]
        messages = present_run(shown, _TASK, _REPLY, "Now name the suspects in JSON.")
        self._prompt = prepare_judging(self._model, JUDGE_NAME, sample, self._passages, messages, _ANSWER_FORMAT)
        if self._prompt.obstacle:
            raise PlayheadError(f"--judge: {self._prompt.obstacle}.")

    def _create_model(self, journal: Sink | None) -> SideModel:
        """Build the judge's model. If the run called the same upstream, that shows which API the upstream speaks."""
        configured = self._config.models.get(self._label)
        upstream = configured.upstream if configured else self._label.partition("/")[0]
        apis = [step.api for step in self._run.steps if step.upstream == upstream and is_conversational(step.api)]
        api = next(filter(None, apis), DEFAULT_API)
        return SideModel(self._label, self._config, self._context.environment, journal, role="judge", api=api)

    def estimate(self) -> CostEstimate:
        """Estimate the judge's one call."""
        estimate = self._model.estimate(self._prompt)
        return sum_estimates([CallEstimate(estimate.model, estimate.usage, estimate.cost_usd)])

    def check_budget(self) -> None:
        """Raise PlayheadError if there is a budget, and the call could cost more."""
        if self._budget is None:
            return
        estimate = self._model.estimate(self._prompt)
        if estimate.most_usd is None:
            raise PlayheadError(
                f"--budget cannot be enforced, because no price is known for {estimate.model}. "
                f'Add it under [prices."{estimate.model}"].'
            )
        if estimate.most_usd > self._budget:
            raise PlayheadError(
                f"the judge's call can cost up to {format_cost(estimate.most_usd)}, and the budget is "
                f"{format_cost(self._budget)}. Raise --budget, or name a cheaper model with --judge."
            )

    def ask(self) -> JudgeOpinion:
        """Check the budget, ask the judge and record its call. This blocks, and runs an event loop of its own."""
        self.check_budget()
        answer = asyncio.run(self._send())
        if answer.failure:
            return self._without_answer(answer, answer.failure)
        proposals = _parse_proposals(answer.text)
        if proposals is None:
            failure = f"its answer is not the JSON that was asked for: “{shorten(answer.text, 200)}”"
            return self._without_answer(answer, failure)
        return JudgeOpinion(self._explain(proposals[:_MAX_PROPOSALS], answer), answer.cost_usd)

    async def _send(self) -> SideAnswer:
        with JournalWriter(self._context.home, self._config.journal.max_bytes) as journal:
            model = self._create_model(journal)
            try:
                return await model.ask(self._prompt)
            finally:
                await model.close()

    def _without_answer(self, answer: SideAnswer, failure: str) -> JudgeOpinion:
        evidence = Evidence(basis="judge", text=f"The judge gave no opinion: {failure}.", runs=_runs_of(answer))
        explanation = Explanation(
            run=self._run.id, summary=evidence.text, evidence=(evidence,), advice=(_ADVICE_WITHOUT_SUSPECT,)
        )
        return JudgeOpinion(explanation, answer.cost_usd, failure)

    def _explain(self, proposals: Sequence[_Proposal], answer: SideAnswer) -> Explanation:
        runs = _runs_of(answer)
        verified: dict[tuple[str | None, str | None], _Suspect] = {}
        rejections = []
        for proposal in proposals:
            try:
                suspect = self._verify(proposal)
                verified.setdefault((suspect.step, suspect.missing_tool), suspect)
            except _RejectedProposalError as error:
                rejections.append(Evidence(basis="judge", text=f"Playhead dropped a suspect: {error}.", runs=runs))

        suspects = list(verified.values())[:_MAX_SUSPECTS]
        if not suspects:
            text = f"The judge {self._label} named no suspect that the run bears out."
            evidence = (Evidence(basis="judge", text=text, runs=runs), *rejections)
            return Explanation(run=self._run.id, summary=text, evidence=evidence, advice=(_ADVICE_WITHOUT_SUSPECT,))

        opinions = []
        for suspect in suspects:
            text = f"In the opinion of {self._label}, {suspect.claim}."
            opinions.append(Evidence(basis="judge", text=text, step=suspect.step, runs=runs, quote=suspect.quote))
        return Explanation(
            run=self._run.id,
            step=suspects[0].step,
            missing_tool=suspects[0].missing_tool,
            basis="judge",
            summary=opinions[0].text,
            evidence=(*opinions, *rejections),
            suspects=tuple(suspect.step for suspect in suspects if suspect.step),
            advice=(_ADVICE_TO_PROVE,),
        )

    def _verify(self, proposal: _Proposal) -> _Suspect:
        """Raises _RejectedProposalError if the run does not bear the proposal out."""
        if proposal.missing_tool:
            return self._verify_missing_call(proposal, proposal.missing_tool)
        step, quote = self._find_quoted_step(proposal)
        if any(finding.step == step.id and finding.recovered for finding in self._run.findings) and step.error:
            raise _RejectedProposalError(f"the run recovered from the error of step {step.n}")
        name = f"step {step.n}"
        if step.tool:
            name += f", {format_call(step.tool.name, step.tool.arguments)},"
        return _Suspect(_add_reason(f"{name} is at fault", proposal), quote, step=step.id)

    def _find_quoted_step(self, proposal: _Proposal) -> tuple[Step, str]:
        """Return the step that has the proposal's quote, and the quote.

        A tool call is part of the response that asked for it, so the judge may name either step for it.
        """
        named = next((step for step in self._run.steps if step.n == proposal.step), None)
        if named is None:
            raise _RejectedProposalError(f"the run has no step {proposal.step or 0}")
        own = [passage for passage in self._passages if passage.step_id == named.id and passage.role != "setting"]
        if quote := _find_quote(proposal, own):
            return named, quote
        for step in self._run.steps:
            if step.tool and step.parent == named.id:
                call = [passage for passage in self._passages if passage.step_id == step.id and passage.role == "call"]
                if quote := _find_quote(proposal, call):
                    return step, quote
        raise _RejectedProposalError(f"the judge's quote is not in step {named.n}")

    def _verify_missing_call(self, proposal: _Proposal, tool: str) -> _Suspect:
        if tool not in self._tool_names:
            raise _RejectedProposalError(f"the agent had no tool called {shorten(tool, 100)}")
        quote = _find_quote(proposal, self._passages)
        if not quote:
            raise _RejectedProposalError(f"the judge's quote for a missing call to {tool} is not in the run")
        claim = f"a call to {tool} is missing"
        if any(step.tool and step.tool.name == tool for step in self._run.steps):
            claim = f"a further call to {tool} is missing"
        return _Suspect(_add_reason(claim, proposal), quote, missing_tool=tool)


def add_opinion(explanation: Explanation, opinion: Explanation) -> Explanation:
    """Merge a judge's opinion into what is known about a run. It replaces only an earlier opinion, or no answer.

    Any stronger evidence keeps its answer, and gains the judge's quotes and suspects.
    """
    if explanation.basis in (None, "judge") and opinion.names_a_cause:
        return replace(opinion, suspects=_merge(opinion.suspects, explanation.suspects))
    if explanation.basis is None:  # its own advice is to ask a judge
        explanation = replace(explanation, advice=opinion.advice)
    return replace(
        explanation,
        evidence=(*explanation.evidence, *opinion.evidence),
        suspects=_merge(explanation.suspects, opinion.suspects),
    )


def _merge(first: Sequence[str], second: Sequence[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys((*first, *second)))


def _describe_failure(run: Run) -> list[Passage]:
    """Return the scores that failed the run. A suspect cannot quote them, since they are no part of the run."""
    failing = [score for score in run.scores if score.ok is False and not score.overruled]
    return [Passage("a score that failed the run", f"{score.name}: {score.note}") for score in failing]


def _find_quote(proposal: _Proposal, passages: Sequence[Passage]) -> str | None:
    return next(iter(verified_quotes([proposal.quote or ""], passages)), None)


def _add_reason(claim: str, proposal: _Proposal) -> str:
    reason = shorten(proposal.reason, _MAX_REASON_LENGTH).removesuffix(".")
    return f"{claim}: {reason}" if reason else claim


def _runs_of(answer: SideAnswer) -> tuple[str, ...]:
    return (answer.run,) if answer.run else ()
