"""Chooses the one answer to why a run failed. The first of these that applies wins:

1. a stored proof by replay;
2. a step that a person has scored as failed;
3. an error that cut the run short;
4. a call that changes something and differs from the passing runs;
5. an error after which the run got nowhere;
6. a stored opinion of a judge, or else the step that an evaluator points to;
7. a weaker difference from the passing runs;
8. a command that failed after the model had finished.
"""

import shlex
from collections.abc import Iterator, Mapping, Sequence

from msgspec.structs import replace

from playhead.analysis.findings.scores import failed_score_finding
from playhead.analysis.formatting import format_score, shorten
from playhead.analysis.reading.tool_errors import find_crash_line, summarize_error
from playhead.analysis.why.answers import (
    NO_SINGLE_STEP,
    SIMULATION_REMARK,
    Answer,
    as_sentence,
    build_cause,
    get_failing_score,
)
from playhead.analysis.why.calls import ObservedRun
from playhead.analysis.why.contrast import Contrast, Kinship, contrast_runs
from playhead.analysis.why.errors import find_deciding_error, list_open_errors, was_cut_short
from playhead.schemas.events import Explained
from playhead.schemas.exchange import Event
from playhead.schemas.runs import Finding, Run, RunSummary, Score
from playhead.schemas.steps import Step, steps_by_id
from playhead.schemas.why import Basis, Evidence, Explanation

_MAX_SUSPECTS = 8
_MAX_HARMLESS_ERRORS = 3
_MESSAGE_CHARS = 300

_FIND_PASSING_RUNS = (
    "Record a run of the same task that passes, and score it as passed. "
    "Playhead compares runs that have the same `task` tag or the same opening request."
)
_ASK_A_JUDGE = "Ask a model for its opinion with `playhead why {run} --judge MODEL`."
_PROVE = "Find the deciding step by replay with `playhead why {run} --prove`."
_CONFIRM = "A difference is not yet a proof. Test it by replay with `playhead why {run} --prove`."
_READ_THE_RUN = "No step is to blame for that error. See how the run ended with `playhead show {run}`."
_SCORE_AS_FAILED = "If its result was wrong, say so with `playhead score {run} --fail`, and ask again."


def has_failed(run: RunSummary) -> bool:
    """Whether a score has failed the run, or it has not come to a proper end."""
    return run.passed is False or run.status in ("failed", "incomplete")


def explain(observed: ObservedRun, events: Sequence[Event], passing: Mapping[Kinship, Sequence[ObservedRun]]) -> Answer:
    """Say why a run failed. `events` are its own, and `passing` has the passing runs of its task."""
    run = observed.run
    if run.passed:
        return Answer(Explanation(run=run.id, summary="The run passed, so there is no failure to explain."), None)
    if run.status == "running" and run.passed is None:
        return Answer(Explanation(run=run.id, summary="The run is still going, and has not failed."), None)

    contrast = _find_best_contrast(observed, passing) if has_failed(run) else None
    answers = list(_list_answers(run, events, contrast))
    if not answers:
        return _explain_lack_of_evidence(run, contrast)
    return _combine(run, answers)


def _find_best_contrast(observed: ObservedRun, passing: Mapping[Kinship, Sequence[ObservedRun]]) -> Contrast | None:
    """Return the strong contrast with the most closely related runs, or else the best of the others."""
    contrasts = []
    for kinship in Kinship:
        if runs := passing.get(kinship):
            contrast = contrast_runs(observed, runs, kinship)
            if contrast.is_strong:
                return contrast
            contrasts.append(contrast)
            if kinship is not Kinship.REPLAY:  # less closely related runs would only add differences that are harmless
                break
    return max(contrasts, key=lambda contrast: contrast.answer.explanation.names_a_cause, default=None)


def _list_answers(run: Run, events: Sequence[Event], contrast: Contrast | None) -> Iterator[Answer]:
    """Yield every answer for which there is evidence, the best first."""
    error = find_deciding_error(run)
    is_fatal = was_cut_short(run)
    failing_scores = [score for score in run.scores if score.ok is False and not score.overruled]

    yield from _read_stored_answer(run, events, "replay")
    for score in failing_scores:
        if score.is_of_one_step:
            yield from _explain_by_score(run, score)
    if error and is_fatal:
        yield _explain_by_error(run, error)
    if contrast and contrast.is_strong:
        yield contrast.answer
    is_bare_exit = error is not None and error.kind == "crash"
    if error and not is_fatal and not is_bare_exit:
        yield _explain_by_error(run, error)
    yield from _read_stored_answer(run, events, "judge")
    for score in failing_scores:
        if not score.is_of_one_step:
            yield from _explain_by_score(run, score)
    if contrast and not contrast.is_strong and contrast.answer.explanation.names_a_cause:
        yield contrast.answer
    if error and not is_fatal and is_bare_exit:
        yield _explain_by_error(run, error)


def _combine(run: Run, answers: Sequence[Answer]) -> Answer:
    """Give the best answer, with the evidence and the suspects of all."""
    best = answers[0]
    evidence: list[Evidence] = []
    suspects: list[str] = []
    for explanation, _ in (best, *answers):
        evidence += explanation.evidence
        suspects += filter(None, (explanation.step, *explanation.suspects))
    explanation = replace(
        best.explanation,
        evidence=tuple(dict.fromkeys(evidence)),
        suspects=tuple(dict.fromkeys(suspects))[:_MAX_SUSPECTS],
    )

    if explanation.basis == "contrast":
        explanation = replace(explanation, advice=(*explanation.advice, *_format_advice(run, _CONFIRM)))

    # A run stays in its group when better evidence confirms the call for which it was put there.
    cause = best.cause
    deciding_turn = _get_turn(run, explanation.step)
    for other in answers:
        is_free = other.explanation.basis in ("contrast", "error")
        if is_free and deciding_turn and _get_turn(run, other.explanation.step) == deciding_turn:
            if cause and other.cause and cause.kind == "failed_score":
                cause = replace(cause, tool=other.cause.tool, signature=other.cause.signature)
            break
    return Answer(explanation, cause)


def _get_turn(run: Run, step_id: str | None) -> str | None:
    """Return the model call that a step is, or that asked for it."""
    step = steps_by_id(run.steps).get(step_id or "")
    if step and step.tool and step.parent:
        return step.parent
    return step_id


def _explain_by_error(run: Run, error: Finding) -> Answer:
    message = shorten(error.message, _MESSAGE_CHARS)
    summary = as_sentence(f"The run ended on an error: {message}")
    if number := run.numbers.get(error.step or ""):
        summary = as_sentence(f"The run never recovered from an error at step {number}: {message}")
    passage = error.evidence
    if run.exit_code and error.kind in ("crash", "unanswered_call"):  # their evidence is the command's stderr
        passage = find_crash_line(passage)
    elif len(passage.splitlines()) > 1:  # the start of a traceback says nothing
        passage = summarize_error(passage)
    quote = shorten(passage, _MESSAGE_CHARS) or None
    evidence = [Evidence(basis="error", text=summary, step=error.step, quote=quote)]
    if error.guess:
        evidence.append(Evidence(basis="error", text="That it is an error is a guess from its text.", step=error.step))
    explanation = Explanation(run=run.id, step=error.step, basis="error", summary=summary, evidence=tuple(evidence))
    if not error.step:
        explanation = replace(explanation, advice=_format_advice(run, _READ_THE_RUN))
    return Answer(explanation, error)


def _explain_by_score(run: Run, score: Score) -> Iterator[Answer]:
    """Yield the opinion of whoever gave a score, if it points to a step of the run."""
    step = steps_by_id(run.steps).get(score.step or "")
    if not step:
        return
    if score.is_of_one_step:
        summary = f"A person scored step {step.n} as {format_score(score)}"
    else:
        opinion = "unsure opinion" if score.unsure else "opinion"
        summary = f"In an evaluator's {opinion}, step {step.n} is why the run {format_score(score)}"
    summary = as_sentence(summary)
    quotes: Sequence[str | None] = score.quotes or [None]
    evidence = tuple(Evidence(basis="judge", text=summary, step=step.id, quote=quote) for quote in quotes)
    explanation = Explanation(run=run.id, step=step.id, basis="judge", summary=summary, evidence=evidence)

    cause: Finding | None = failed_score_finding(score, step.id)
    if cause and (tool := _get_tool(step)):
        cause = build_cause(run, cause.message, step, tool, "blamed")
    yield Answer(explanation, cause)


def _read_stored_answer(run: Run, events: Sequence[Event], basis: Basis) -> Iterator[Answer]:
    """Yield the latest stored answer with this basis, if it still fits the run."""
    stored = (Explained.from_event(event) for event in sorted(events, key=lambda event: event.time, reverse=True))
    latest = next((found for found in stored if found and found.explanation.basis == basis), None)
    if not latest or latest.step_count != run.step_count:
        return
    explanation = replace(latest.explanation, run=run.id)
    step = steps_by_id(run.steps).get(explanation.step or "")
    if explanation.step and not step:
        return

    message = shorten(explanation.summary, _MESSAGE_CHARS).removesuffix(".")
    message = message[:1].lower() + message[1:]  # a cause continues a sentence
    if explanation.simulated:
        message += f" ({SIMULATION_REMARK})"
    if step:
        cause = build_cause(run, message, step, _get_tool(step), "blamed")
    elif explanation.missing_tool:
        cause = build_cause(run, message, None, explanation.missing_tool, "missing")
    elif basis == "replay":
        cause = build_cause(run, message, None, None, NO_SINGLE_STEP)
    else:
        return
    yield Answer(explanation, cause)


def _get_tool(step: Step) -> str | None:
    """Return the tool that a step ran, or the first that it asked for."""
    if step.tool:
        return step.tool.name
    return next((call.name for call in step.tool_calls), None)


def _explain_lack_of_evidence(run: Run, contrast: Contrast | None) -> Answer:
    errors = list_open_errors(run)[:_MAX_HARMLESS_ERRORS]
    numbers = run.numbers
    evidence = []
    for error in errors:
        number = numbers.get(error.step or "")
        text = f"Nothing shows that the error at step {number} mattered: {error.message}"
        evidence.append(Evidence(basis="error", text=as_sentence(shorten(text, _MESSAGE_CHARS)), step=error.step))

    advice: tuple[str, ...] = (_ASK_A_JUDGE, _PROVE)
    if not has_failed(run):
        explanation = Explanation(run=run.id, summary="The run has not failed: it finished, and no score fails it.")
        advice = (_SCORE_AS_FAILED,)
    elif contrast:
        explanation = contrast.answer.explanation
    else:
        summary = "There is no evidence of why the run failed: no error decided it, and its task has no passing run."
        explanation = Explanation(run=run.id, summary=summary)
        advice = (_FIND_PASSING_RUNS, *advice)
    explanation = replace(
        explanation,
        evidence=(*explanation.evidence, *evidence),
        suspects=tuple(dict.fromkeys([*explanation.suspects, *(error.step for error in errors if error.step)])),
        advice=_format_advice(run, *advice),
    )
    return Answer(explanation, get_failing_score(run))


def _format_advice(run: Run, *templates: str) -> tuple[str, ...]:
    return tuple(template.format(run=shlex.quote(run.id)) for template in templates)
