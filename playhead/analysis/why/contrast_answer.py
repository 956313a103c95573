"""Puts the differences between a failed run and passing runs into words."""

import json
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from playhead.analysis.formatting import format_call, format_count, format_list, shorten
from playhead.analysis.why.answers import SIMULATION_REMARK, Answer, build_cause
from playhead.analysis.why.arguments import Argument, find_numbers
from playhead.analysis.why.calls import MadeCall
from playhead.analysis.why.differences import (
    Difference,
    ExtraCall,
    MissingCall,
    WrongArgument,
)
from playhead.schemas.runs import Run
from playhead.schemas.steps import Step
from playhead.schemas.why import Evidence, Explanation

_MAX_SUSPECTS = 5
_MAX_OTHER_DIFFERENCES = 3
_VALUE_CHARS = 80
_NAME_CHARS = 100


class _Description(NamedTuple):
    """A difference in words."""

    call: MadeCall | None  # of the failed run
    tool: str
    sentence: str
    cause: str  # the same without anything that a passing run sent
    pattern: str  # equal for the same mistake in another run
    runs: tuple[str, ...]


class ContrastWriter:
    """Writes the answer of one contrast. It calls each passing run a `noun`, and says their `relation` to the run."""

    def __init__(self, run: Run, passing: Sequence[Run], noun: str, relation: str) -> None:
        self._run = run
        self._passing = passing
        self._ids = tuple(other.id for other in passing)
        self._is_simulated = any(step.simulated for other in passing for step in other.steps)
        self._noun = noun
        compared = f"Playhead compared the run with {format_count(len(passing), self._noun)} {relation}."
        self._compared = self._evidence(compared, None, self._ids)

    def blame(self, differences: Sequence[Difference], doubt: str = "", advice: str = "") -> Answer:
        """Name the first difference. `doubt` says why it is only weak evidence."""
        first, *others = map(self._describe, differences)
        step = first.call.step if first.call else None
        evidence = [self._compared, self._evidence(first.sentence, step, first.runs)]
        for other in others[:_MAX_OTHER_DIFFERENCES]:
            evidence.append(self._evidence(other.sentence, other.call.step if other.call else None, other.runs))
        missing = [found for found in differences if isinstance(found, MissingCall) and not found.was_attempt_right]

        explanation = Explanation(
            run=self._run.id,
            step=step.id if step else None,
            missing_tool=missing[0].call.name if missing else None,
            basis="contrast",
            summary=first.sentence,
            evidence=tuple(evidence),
            suspects=self._list_suspects(differences),
            simulated=self._is_simulated,
            advice=(advice,) if advice else (),
        )
        cause = build_cause(self._run, first.cause, step, first.tool, first.pattern)
        answer = Answer(explanation, cause)
        if isinstance(differences[0], MissingCall) and differences[0].was_attempt_right:
            return self._blame_error(answer)
        return self._label(answer, doubt)

    def _blame_error(self, answer: Answer) -> Answer:
        """Blame the tool, since the run made the right call."""
        errors = (finding for finding in self._run.findings if finding.step == answer.explanation.step)
        error = next((finding for finding in errors if finding.class_ != "advice"), None)
        return Answer(replace(answer.explanation, basis="error"), error or answer.cause)

    def _label(self, answer: Answer, doubt: str) -> Answer:
        """Say in both forms of an answer that its evidence is weak, or made up in part."""
        explanation, cause = answer
        summary = explanation.summary
        remarks = []
        if doubt:
            summary = f"{summary.removesuffix('.')} (weak evidence: {doubt})."
            remarks.append("weak evidence")
        if self._is_simulated:
            remarks.append(SIMULATION_REMARK)
        if cause and remarks:
            cause = replace(cause, message=f"{cause.message} ({', '.join(remarks)})")
        return Answer(replace(explanation, summary=summary), cause)

    def blame_final_response(self) -> Answer | None:
        """Name the response to a single request, if it has another number than those on which passing runs agree."""
        responses = [_list_responses(run) for run in (self._run, *self._passing)]
        if any(len(found) != 1 for found in responses):
            return None
        own, *others = (find_numbers(step.text) for [step] in responses)
        lacking = set.intersection(*others) - own
        surplus = own.difference(*others)
        if not lacking or not surplus:
            return None
        [step] = responses[0]
        said = shorten(format_list(sorted(surplus)), _VALUE_CHARS)
        expected = shorten(format_list(sorted(lacking)), _VALUE_CHARS)
        sentence = f"Step {step.n} answered with {said}; {self._count(self._ids)} answered with {expected}."
        explanation = Explanation(
            run=self._run.id,
            step=step.id,
            basis="contrast",
            summary=sentence,
            evidence=(self._compared, self._evidence(sentence, step, self._ids)),
            suspects=(step.id,),
            simulated=self._is_simulated,
        )
        message = f"the response has {said}, unlike {self._count(self._ids)}"
        cause = build_cause(self._run, message, step, None, "response")
        return self._label(Answer(explanation, cause), "only the response differs")

    def blame_nothing(self, differences: Sequence[Difference]) -> Answer:
        """Say that no difference matters. Those that there are still give a proof somewhere to start."""
        explanation = Explanation(
            run=self._run.id,
            summary=f"No call that matters sets the run apart from {self._count(self._ids)}, so no step is blamed.",
            evidence=(self._compared,),
            suspects=self._list_suspects(differences),
        )
        return Answer(explanation, None)

    def _list_suspects(self, differences: Sequence[Difference]) -> tuple[str, ...]:
        """List the steps of the differences, and then the last response, where a missing call could still have come."""
        calls = [self._describe(difference).call for difference in differences]
        steps = [call.step for call in calls if call][: _MAX_SUSPECTS - 1]
        steps += [step for step in self._run.steps if step.kind == "model"][-1:]
        return tuple(dict.fromkeys(step.id for step in steps))

    def _describe(self, difference: Difference) -> _Description:
        if isinstance(difference, WrongArgument):
            return self._describe_argument(difference)
        if isinstance(difference, ExtraCall):
            return self._describe_extra(difference)
        return self._describe_missing(difference)

    def _describe_argument(self, wrong: WrongArgument) -> _Description:
        call = wrong.call
        tool = shorten(call.name, _NAME_CHARS)
        path = shorten(wrong.path.removesuffix("[]"), _NAME_CHARS)
        passing = self._count(wrong.runs)
        if wrong.sent:
            sent = f"with {path}={_format_argument(wrong.path, wrong.sent)}"
            own_words = sent
        else:
            sent = f"without {path}"
            own_words = "without an argument"  # even its name comes from another run
        expected = "left it out"
        if wrong.expected:
            expected = f"used {_format_argument(wrong.path, wrong.expected)}"
        sentence = f"Step {call.step.n} called {tool} {sent}; {passing} {expected}."
        cause = f"{tool} was called {own_words}, unlike in {passing}"
        return _Description(call, call.name, sentence, cause, f"argument {wrong.path}", wrong.runs)

    def _describe_extra(self, extra: ExtraCall) -> _Description:
        call = extra.call
        shown = format_call(call.name, call.arguments)
        passing = self._count(self._ids)
        if extra.repeats and not extra.is_new_tool:
            sentence = f"Step {call.step.n} repeated step {extra.repeats.step.n}, {shown}, unlike {passing}."
            cause = f"{shown} was repeated, unlike in {passing}"
            return _Description(call, call.name, sentence, cause, "repeated", self._ids)
        deed = "that tool" if extra.is_new_tool else "that call"
        sentence = f"Step {call.step.n} called {shown}; {passing} did without {deed}."
        return _Description(call, call.name, sentence, f"{shown} was called, unlike in {passing}", "extra", self._ids)

    def _describe_missing(self, missing: MissingCall) -> _Description:
        name = missing.call.name
        tool = shorten(name, _NAME_CHARS)
        passing = self._count(self._ids)
        if attempt := missing.attempt:
            assert attempt.step.error
            error = shorten(attempt.step.error.message, _VALUE_CHARS)
            shown = format_call(name, attempt.arguments)
            sentence = f"Step {attempt.step.n} called {shown}, which failed with “{error}”; {tool} worked in {passing}."
            cause = f"{shown} failed with “{error}”, but {tool} worked in {passing}"
            return _Description(attempt, name, sentence, cause, "failed", self._ids)
        if missing.made:
            made = "once" if missing.made == 1 else f"{missing.made} times"
            sentence = f"The run called {tool} only {made}; {passing} called it at least {missing.expected} times."
            cause = f"{tool} was called only {made}, unlike in {passing}"
        else:
            sentence = f"The run never called {tool}; {passing} did."
            cause = f"{tool} was never called, unlike in {passing}"
        return _Description(None, name, sentence, cause, "missing", self._ids)

    def _count(self, runs: Sequence[str]) -> str:
        total = len(self._ids)
        if len(runs) < total:
            return f"{len(runs)} of {total} {self._noun}s"
        if total == 1:
            return f"the {self._noun}"
        if total == 2:
            return f"both {self._noun}s"
        return f"all {total} {self._noun}s"

    def _evidence(self, text: str, step: Step | None, runs: tuple[str, ...]) -> Evidence:
        step_id = step.id if step else None
        return Evidence(basis="contrast", text=text, step=step_id, runs=runs, simulated=self._is_simulated)


def _format_argument(path: str, argument: Argument) -> str:
    value = list(argument.values) if "[]" in path else argument.values[0]
    return shorten(json.dumps(value, ensure_ascii=False), _VALUE_CHARS)


def _list_responses(run: Run) -> list[Step]:
    """List the steps in which the main agent answered in text."""
    sub_agents = set()
    for step in run.steps:
        if step.spawned_by or step.parent in sub_agents:
            sub_agents.add(step.id)
    return [step for step in run.steps if step.text and not step.tool_calls and step.id not in sub_agents]
