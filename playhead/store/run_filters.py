"""Turn a `RunFilter` into conditions on the table of runs. Lists of runs and figures about runs both use them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import get_args

from playhead.schemas.errors import PlayheadError
from playhead.schemas.runs import Status
from playhead.schemas.stats import Origin
from playhead.store import verdicts
from playhead.store.filters import (
    ALL_MODEL_CALLS,
    CAUSE_MESSAGE,
    CURRENT_CAUSE,
    CURRENT_STATUS,
    IS_JUDGE,
    MAX_RUNS,
    MAX_WORDS,
    START,
    Conditions,
    RunFilter,
    Scope,
    check_choice,
    check_length,
    continue_from,
    parse_time,
)

_MAX_RUN_ID_LENGTH = 1000
_SCORE_TERMS = {
    "passed": "passed = true",
    "failed": "passed = false",
    "scored": "passed IS NOT NULL",
    "unscored": "passed IS NULL",
}
_CURRENT_VERDICTS = "(SELECT run, name, ok AS passed, scored_at AS ts FROM scores_view WHERE NOT overruled)"
_MATCHES = ("calls", "either", "scores")


def listed_runs(wanted: RunFilter) -> Conditions:
    """Validate a filter and return its conditions on `runs`. `q` and `words` are left to `search`."""
    check_run_filter(wanted)
    if wanted.without and wanted.match not in ("calls", "either"):
        raise PlayheadError("`without` is about model calls. Add `match=calls`, or remove it.")
    where = Conditions()
    if wanted.match == "scores":
        where.add(_match_scores(where, wanted))
        wanted = replace(wanted, match="", since="", until="", score="", evaluator="")
    where.add(_match_run_or_calls(where, wanted)).from_origin(wanted)
    add_run_outcome(where, wanted)
    if wanted.cursor:
        continue_from(where, wanted.cursor, "<")
    return where


def _match_run_or_calls(where: Conditions, wanted: RunFilter) -> str:
    """Return the term for the filters that apply to a run or to its calls, as `match` says."""
    run = where.nested().within(wanted, "id")
    run.with_step(wanted.model, wanted.module, wanted.route, wanted.target, wanted.version)
    calls_may_differ = wanted.tags or wanted.since or wanted.until
    if not wanted.match or (wanted.match == "either" and not calls_may_differ):
        return str(run)
    has_call = f"id IN (SELECT run FROM {ALL_MODEL_CALLS} WHERE {where.nested().matching_calls(wanted)})"
    if wanted.match == "calls":
        return has_call
    return f"(({run}) OR {has_call})"


def _match_scores(where: Conditions, wanted: RunFilter) -> str:
    """Return the term for the runs that got a verdict in the period, with the filter's outcome and evaluator."""
    scores = where.nested().since(wanted.since).until(wanted.until).add(_SCORE_TERMS[wanted.score or "scored"])
    if wanted.evaluator:
        scores.equals("name", wanted.evaluator)
    return f"id IN (SELECT run FROM {_CURRENT_VERDICTS} WHERE {scores})"


def add_run_outcome(where: Conditions, wanted: RunFilter) -> None:
    """Add the conditions that only a whole run can meet, such as its status and its score."""
    if wanted.score:
        where.add(_SCORE_TERMS[wanted.score])
    if wanted.status:
        where.is_in(f"toString({CURRENT_STATUS})", wanted.status.split(","))
    if wanted.cause == "any":
        where.add(f"{CURRENT_CAUSE} != ''")
    elif wanted.cause:
        where.is_in(CURRENT_CAUSE, wanted.cause.split(","))
    if wanted.cause_message:
        where.equals(CAUSE_MESSAGE, wanted.cause_message)
    if wanted.tool:
        where.add(f"arrayExists(tool -> tool.1 = {where.bind_text(wanted.tool)}, tools)")
    if wanted.replay_of:
        where.equals("replay_of", wanted.replay_of[:_MAX_RUN_ID_LENGTH])
    if wanted.attention:
        where.add("attention != ''").only_real(wanted.tags)
    if wanted.evaluator:
        verdict = where.nested().equals("name", wanted.evaluator).add(verdicts.TERMS[wanted.verdict or "any"])
        _keep_finished(where, wanted.tags).add(f"id IN (SELECT run FROM {verdicts.PAIRED_VERDICTS} WHERE {verdict})")


def check_run_filter(wanted: RunFilter) -> None:
    """Raise PlayheadError if a filter has a value that is unknown or too long."""
    if not 1 <= wanted.limit <= MAX_RUNS:
        raise PlayheadError(f"limit must be from 1 to {MAX_RUNS}. To get more runs, pass `next` as the cursor.")
    step_filters = (wanted.model, wanted.tool, wanted.module, wanted.route, wanted.target, wanted.version)
    texts = (wanted.q, wanted.words, wanted.cause, wanted.cause_message, wanted.status, wanted.evaluator)
    check_length([*wanted.tags, *wanted.without], *texts, *step_filters)
    if wanted.score and wanted.score not in _SCORE_TERMS:
        raise PlayheadError(
            f"runs cannot be filtered by the score '{wanted.score}'. Use passed, failed or unscored, "
            "or scored for the first two."
        )
    for status in wanted.status.split(","):
        check_choice("a status", status, get_args(Status))
    check_choice("an origin", wanted.origin, get_args(Origin))
    check_choice("a value for `match`", wanted.match, _MATCHES)
    check_choice("a kind of verdict", wanted.verdict, verdicts.TERMS)
    if wanted.verdict and not wanted.evaluator:
        raise PlayheadError("`verdict` is about one evaluator. Name it with `evaluator`.")
    if len(wanted.words.split()) > MAX_WORDS:
        raise PlayheadError(f"`words` takes at most {MAX_WORDS} words. Use fewer, or use `q` to search for a phrase.")


def finished_runs(wanted: RunFilter) -> Conditions:
    """Narrow a filter to the runs that called a model and have ended.

    Replays and judges' runs are always left out, and trials unless a tag asks for them.
    """
    return _keep_finished(listed_runs(wanted), wanted.tags)


def _keep_finished(where: Conditions, tags: Sequence[str]) -> Conditions:
    where.only_real(tags).add(f"NOT {IS_JUDGE}")
    return where.add(
        f"replay_of = '' AND {CURRENT_STATUS} != 'running' AND JSONExtractUInt(summary, 'model_calls') > 0"
    )


def runs_to_delete(scope: Scope, ended_before: str) -> Conditions:
    """Select the runs that are in a scope and had ended by that time.

    It is enough that one of a run's steps has the tags, the user or the session, since it may hold that user's data.
    """
    check_length(scope.tags, scope.user, scope.session)
    where = Conditions().since(scope.since).until(scope.until)
    terms = []
    if scope.tags:
        terms.append(where.match_tags(scope.tags))
    if scope.user:
        terms.append(f"user = {where.bind_text(scope.user)}")
    if scope.session:
        terms.append(f"session = {where.bind_text(scope.session)}")
    for term in terms:
        where.add(f"({term} OR id IN (SELECT run FROM steps WHERE {term}))")
    if ended_before:
        end = f"{START} + toInt64(duration_ms * 1000)"
        where.before(parse_time(ended_before), end)
    return where
