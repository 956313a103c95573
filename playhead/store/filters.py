"""Build the filters of the store's queries.

Every query that reads recorded data for a user takes its WHERE clause from a `Conditions`, and its subqueries from this
module. `run_filters`, `call_filters` and `id_filters` build on it. A rule for all such queries belongs here,
unless it is about who may see a row: `confinement` decides that. The exceptions are the store's own upkeep
(migrations, erasing rows, restoring a recorder's state, messages between recorders) and `playhead sql`, which reads the
SQL views.
"""

import copy
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from datetime import UTC, datetime, timedelta
from typing import Self

from playhead.schemas.errors import PlayheadError
from playhead.schemas.exchange import now
from playhead.schemas.runs import EXPERIMENT_TAG, JUDGE_TAG, JUDGED_RUN_TAG, TRIAL_TAG, WHY_TAG, RunSummary
from playhead.store.confinement import id_is_in
from playhead.store.database import Row, as_hex, to_microseconds
from playhead.wire.providers.registry import embedding_apis

MAX_RUNS = 1000
MAX_WORDS = 8

_MAX_PARAMETER_LENGTH = 100_000  # a server accepts 128 KB
_MAX_FILTER_LENGTH = 2000
_TIME_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}
_AGE = re.compile(r"(\d+)([smhdw])")
_CURSOR = re.compile(r"(?P<start>[0-9]{1,18})-(?P<id>(?:[0-9a-f]{2}){1,800})")

# SQL expressions

START = "toUnixTimestamp64Micro(ts)"
"""When a run, a step or an event began, in microseconds."""

IS_TRIAL = f"mapContains(tags, '{TRIAL_TAG}')"
IS_JUDGE = f"mapContains(tags, '{JUDGE_TAG}')"
IS_WHY_REPLAY = f"mapContains(tags, '{WHY_TAG}')"

ORIGIN = f"""multiIf(
    tags['{JUDGE_TAG}'] = 'simulator', 'simulator', {IS_JUDGE}, 'judge', replay_of != '', 'replay',
    {IS_TRIAL}, 'experiment', 'real'
)"""
"""The `Origin` of a run or a call."""

NOT_IN_A_JUDGES_RUN = f"run NOT IN (SELECT id FROM runs WHERE {IS_JUDGE})"
"""A condition on steps."""

IS_EMBEDDING = f"has({embedding_apis()}, toString(api))"

_REQUESTED_MODEL = "if(empty(attempts), requested_model, attempts[-1].2)"
MODEL_NAME = f"if({_REQUESTED_MODEL} != '' AND startsWith(model, {_REQUESTED_MODEL}), {_REQUESTED_MODEL}, model)"
"""The name under which a step's model is counted.

A response often adds a date to the requested name, while an error has only the requested name. Both are counted under
the requested name.
"""

LAST_TARGET = "attempts[-1].1"
"""Where the last attempt of a routed call went. It is empty for any other call."""

# These two do in SQL what `RunSummary.as_of` does. The cause uses a subquery so that it parses only the summaries of
# the runs that are waiting. An earlier release stored a cause even for a run that passed.
_IS_WAITING = "ifNull(quiet_at > now64(6), 0)"
_LACKS_ONLY_A_RESULT = "status = 'incomplete' AND JSONExtractString(summary, 'cause', 'kind') = 'unanswered_call'"
CURRENT_STATUS = f"if({_IS_WAITING}, 'running', status)"
_AWAITS_A_RESULT = f"(id, version) IN (SELECT id, version FROM runs WHERE {_IS_WAITING} AND {_LACKS_ONLY_A_RESULT})"
CURRENT_CAUSE = f"if(ifNull(passed, false) OR {_AWAITS_A_RESULT}, '', cause)"

CAUSE_MESSAGE = "lower(hex(cityHash64(JSONExtractString(summary, 'cause', 'message'))))"
"""A short key for the message of a run's cause, which may be too long for a URL."""

# Subqueries from which figures are computed. They leave out replays, whose latencies are not real and whose
# failures are not new.

LIVE_RUNS = "(SELECT * FROM runs FINAL WHERE replay_of = '')"
REAL_RUNS = f"(SELECT * FROM {LIVE_RUNS} WHERE NOT {IS_TRIAL} AND NOT {IS_JUDGE})"
LIVE_RUNS_WITH_A_CAUSE = f"(SELECT * FROM {LIVE_RUNS} WHERE {CURRENT_CAUSE} != '')"

_RUN_FIELDS = "(SELECT id AS run, tags AS run_tags, replay_of, user, session, passed FROM runs FINAL)"

_HAS_ENDED = "(status IS NOT NULL OR error != '')"
_WAS_REFUSED = "(error IN ('limit', 'stopped', 'budget') AND ifNull(status, 0) = 400 AND empty(attempts))"


def _model_calls(condition: str) -> str:
    return f"""(
    SELECT s.* EXCEPT tags, mapUpdate(r.run_tags, s.tags) AS tags, r.user AS user, r.session AS session,
        r.passed AS passed, r.replay_of AS replay_of
    FROM (
        SELECT run, ts, id, tags, api, model, requested_model, module, setup, status, error,
            latency_ms, input_tokens, output_tokens, cost_usd, policy, rule, attempts, step
        FROM steps FINAL WHERE (kind = 'model' OR model != '') AND {condition}
    ) AS s JOIN {_RUN_FIELDS} AS r USING run
)"""


CALLS_IN_FLIGHT = _model_calls(f"NOT {_HAS_ENDED}")

ALL_MODEL_CALLS = _model_calls(f"{_HAS_ENDED} AND NOT {_WAS_REFUSED}")
"""The model calls that have ended, each with its run's user, session, `passed` and tags. Its own tags come first.

This includes billed plain HTTP calls, such as those for images. It leaves out the calls that a limit or a stop refused,
which say nothing about a model.
"""

MODEL_CALLS = f"(SELECT * FROM {ALL_MODEL_CALLS} WHERE replay_of = '')"

VERSIONED_STEPS = f"""(
    SELECT s.* EXCEPT tags, mapUpdate(r.run_tags, s.tags) AS tags, r.user AS user, r.session AS session,
        r.passed AS passed
    FROM (SELECT run, ts, id, tags, setup FROM steps WHERE setup != '') AS s
    JOIN {_RUN_FIELDS} AS r USING run WHERE r.replay_of = ''
)"""
"""The steps that have a prompt version, with the same fields of their runs as `MODEL_CALLS`. A step may repeat."""

GATE_CHECKS = f"""(
    SELECT e.run AS run, e.id AS id, e.ts AS ts, e.data AS data, r.run_tags AS tags, r.user AS user,
        r.session AS session, r.replay_of AS replay_of
    FROM (SELECT run, id, ts, data FROM events FINAL WHERE kind = 'check') AS e LEFT JOIN {_RUN_FIELDS} AS r USING run
)"""


class Conditions:
    """A WHERE clause and the values that it binds.

    Its string form joins all terms with AND:

        where = Conditions("kind = 'model'").equals("module", module)
        rows = database.query(f"SELECT id FROM steps WHERE {where}", where.parameters)

    Terms and columns are SQL. Anything that comes from a user must go through one of the methods that bind values.
    """

    def __init__(self, *terms: str) -> None:
        self.parameters: dict[str, int | str | list[str]] = {}
        self.start: datetime | None = None  # set by `since`
        self.end: datetime | None = None  # set by `until`
        self._terms = list(terms)

    def __str__(self) -> str:
        return " AND ".join(self._terms) or "1"

    @property
    def is_empty(self) -> bool:
        return not self._terms

    def copy(self) -> Self:
        return copy.deepcopy(self)

    def nested(self) -> "Conditions":
        """Return empty conditions for a subquery. What they bind is added to these parameters."""
        inner = Conditions()
        inner.parameters = self.parameters
        return inner

    def add(self, term: str) -> Self:
        self._terms.append(term)
        return self

    def equals(self, column: str, text: str) -> Self:
        return self.add(f"{column} = {self.bind_text(text)}")

    def starts_with(self, column: str, prefix: str) -> Self:
        return self.add(f"startsWith({column}, {self.bind_text(prefix)})")

    def is_in(self, column: str, texts: Iterable[str]) -> Self:
        return self.add(f"{column} IN {self.bind_texts(texts)}")

    def is_among(self, column: str, ids: Sequence[str]) -> Self:
        """Like `is_in`, for more ids than fit in one parameter."""
        terms = [f"{column} IN {self.bind_texts(batch)}" for batch in split_ids(ids, MAX_RUNS)]
        return self.add(f"({' OR '.join(terms) or '0'})")

    def before(self, time: datetime, expression: str = START) -> Self:
        return self.add(f"{expression} < {self.bind_time(time)}")

    def since(self, text: str) -> Self:
        """Keep the rows from a time that the user gave. An empty text keeps all."""
        if text:
            self.start = parse_time(text)
            self.add(f"{START} >= {self.bind_time(self.start)}")
        return self

    def until(self, text: str) -> Self:
        """Keep the rows from before a time that the user gave. An empty text keeps all."""
        if text:
            self.end = parse_time(text)
            self.before(self.end)
        return self

    def within(self, scope: "Scope", run_column: str) -> Self:
        """Keep the runs or calls that are in a scope. `run_column` has the run's id."""
        check_length(scope.tags, scope.user, scope.session)
        if scope.project:
            self.add(id_is_in(scope.project, run_column))
        if scope.user:
            self.equals("user", scope.user)
        if scope.session:
            self.equals("session", scope.session)
        return self.tagged(scope.tags).since(scope.since).until(scope.until)

    def tagged(self, tags: Sequence[str]) -> Self:
        """Keep the rows that have all these tags, each written as KEY or KEY=VALUE."""
        return self.add(self.match_tags(tags))

    def only_real(self, tags: Sequence[str]) -> Self:
        """Leave out trials and judges' runs, unless these tags ask for them. Trials would swamp a week of real runs."""
        keys = {tag.partition("=")[0] for tag in tags}
        if keys.isdisjoint((EXPERIMENT_TAG, TRIAL_TAG)):
            self.add(f"NOT {IS_TRIAL}")
        if keys.isdisjoint((JUDGE_TAG, JUDGED_RUN_TAG)):
            self.add(f"NOT {IS_JUDGE}")
        return self

    def with_step(
        self, model: str = "", module: str = "", route: str = "", target: str = "", version: str = ""
    ) -> Self:
        """Keep the runs in which one step has all of these. An empty value matches any step."""
        steps = "steps"
        terms = []
        if model:
            terms.append(f"has([toString(model), {MODEL_NAME}], {self.bind_text(model)})")
        if module:
            terms.append(f"module = {self.bind_text(module)}")
        if route:
            terms.append(f"rule = {self.bind_text(route)}")
        if target:
            steps = "steps FINAL"  # an earlier row of a step may end with an attempt that was not its last
            terms.append(f"{LAST_TARGET} = {self.bind_text(target)}")
        if version:
            terms.append(f"setup = {self.bind_text(version)}")
        if terms:
            self.add(f"id IN (SELECT run FROM {steps} WHERE {' AND '.join(terms)})")
        return self

    def from_origin(self, wanted: "RunFilter") -> Self:
        """Keep the runs or calls that a filter's `real`, `batches` and `origin` allow."""
        if wanted.real:
            self.add("replay_of = ''").only_real(wanted.tags)
        if not wanted.batches:
            self.add(f"NOT ({IS_TRIAL} OR {IS_JUDGE} OR {IS_WHY_REPLAY})")
            self.add("NOT (replay_of != '' AND mapContains(tags, 'comparison'))")
        if wanted.origin:
            self.equals(ORIGIN, wanted.origin)
        return self

    def matching_calls(self, wanted: "RunFilter", target: str = LAST_TARGET) -> Self:
        """Keep the model calls that match a filter by their own time, tags and fields. `target` is SQL."""
        self.within(wanted, "run").from_origin(wanted)
        values = {
            MODEL_NAME: wanted.model,
            "module": wanted.module,
            "rule": wanted.route,
            target: wanted.target,
            "setup": wanted.version,
        }
        for column, value in values.items():
            if value:
                self.equals(column, value)
        for exclusion in wanted.without:
            field, has_value, value = exclusion.partition("=")
            column = target if field == "target" else self.call_field(field)
            comparison = "!=" if has_value else "="
            self.add(f"{column} {comparison} {self.bind_text(value)}")
        return self

    def call_field(self, name: str) -> str:
        """Return an expression for a field by which model calls can be grouped: `model`, `module` or `tag:KEY`."""
        match name.partition(":"):
            case ("model", _, ""):
                return f"toString({MODEL_NAME})"
            case ("module", _, ""):
                return "toString(module)"
            case ("tag", _, key) if key:
                return f"toString(tags[{self.bind_text(key)}])"
        raise PlayheadError(f"a field must be model, module or tag:KEY, as in tag:release, and not '{name}'.")

    def match_tags(self, tags: Sequence[str]) -> str:
        """Return an expression that is true for the rows that have all these tags."""
        terms = []
        for tag in filter(None, tags):
            key, has_value, value = tag.partition("=")
            bound_key = self.bind_text(key)
            terms.append(f"mapContains(tags, {bound_key})")
            if has_value:
                terms.append(f"tags[{bound_key}] = {self.bind_text(value)}")
        return " AND ".join(terms) or "1"

    # Each of these binds a value, and returns the SQL expression that stands for it.

    def bind_text(self, text: str) -> str:
        return f"unhex({self.bind(as_hex(text), 'String')})"

    def bind_texts(self, texts: Iterable[str]) -> str:
        encoded = [as_hex(text) for text in texts]
        return f"(SELECT unhex(arrayJoin({self.bind(encoded, 'Array(String)')})))"

    def bind_time(self, time: datetime) -> str:
        return self.bind(to_microseconds(time), "Int64")

    def bind(self, value: int | str | list[str], sql_type: str) -> str:
        name = f"p{len(self.parameters)}"
        self.parameters[name] = value
        return f"{{{name}:{sql_type}}}"


# Filters that users give


@dataclass(frozen=True)
class Scope:
    """The filters that lists and figures share, as the user gave them. An empty value filters nothing."""

    tags: Sequence[str] = ()
    since: str = ""
    _: KW_ONLY
    until: str = ""
    user: str = ""
    session: str = ""
    project: str = ""

    @property
    def is_everything(self) -> bool:
        return not (self.tags or self.since or self.until or self.user or self.session or self.project)

    def scope(self) -> "Scope":
        """Return only the shared filters of a filter that has more."""
        return Scope(
            self.tags, self.since, until=self.until, user=self.user, session=self.session, project=self.project
        )


EVERYTHING = Scope()


@dataclass(frozen=True, kw_only=True)
class RunFilter(Scope):
    """Which runs to list."""

    status: str = ""
    """One status, or several with commas between them."""
    score: str = ""
    """`passed`, `failed`, `scored` or `unscored`."""
    q: str = ""
    """A phrase that the run must contain."""
    limit: int = 50
    cursor: str = ""
    cause: str = ""
    """The signature of the run's cause, several with commas between them, or `any`."""
    cause_message: str = ""
    """A value of `CAUSE_MESSAGE`."""
    attention: bool = False
    """Keep only the runs that need a person."""
    model: str = ""
    tool: str = ""
    module: str = ""
    route: str = ""
    target: str = ""
    """The target of a routed call's last attempt."""
    version: str = ""
    """The id of a prompt version."""
    replay_of: str = ""
    real: bool = False
    """Leave out replays, and also trials and judges' runs unless a tag asks for them."""
    batches: bool = True
    """Include trials, judges' runs and the replays of comparisons, proofs and fixes."""
    words: str = ""
    """Words that the run must contain, each in any place."""
    origin: str = ""
    match: str = ""
    """With `calls`, one of the run's model calls must match the period, the tags and the filters on steps, in place of
    the run itself. With `either`, one of the two is enough. With `scores`, the period, `score` and `evaluator` select
    by one of the run's scores."""
    without: Sequence[str] = ()
    """Each is a field that a model call must lack, or FIELD=VALUE for a value that it must not have."""
    evaluator: str = ""
    """The name of an evaluator that has given the run a verdict."""
    verdict: str = ""
    """What must be true of that verdict: one of `verdicts.TERMS`."""


def check_choice(what: str, value: str, choices: Collection[str]) -> None:
    """Raise PlayheadError if a value is given, and is not one of the choices."""
    if value and value not in choices:
        raise PlayheadError(f"'{value[:100]}' is not {what}. Use one of {', '.join(choices)}.")


def format_cursor(last_run: RunSummary) -> str:
    """Return the cursor of the page that follows this run."""
    return f"{to_microseconds(last_run.started_at)}-{as_hex(last_run.id)}"


def cursor_after(rows: Sequence[Row], limit: int) -> str | None:
    """Return the cursor of the page after the first `limit` rows, if there are more. A row starts with its order."""
    if len(rows) <= limit:
        return None
    number, row_id, *_ = rows[limit - 1]
    return f"{number}-{row_id.hex()}"


def continue_from(where: Conditions, cursor: str, comparison: str, order: str = f"{START}, id") -> None:
    """Keep the rows that sort before or after a cursor's. `comparison` and `order`, a number and an id, are SQL."""
    match = _CURSOR.fullmatch(cursor)
    if not match:
        raise PlayheadError("that cursor is not valid. Pass the `next` of an earlier response unchanged.")
    start = where.bind(int(match["start"]), "Int64")
    run_id = where.bind(match["id"], "String")
    where.add(f"({order}) {comparison} ({start}, unhex({run_id}))")


def real_traffic(scope: Scope, run_column: str) -> Conditions:
    """Select the runs or calls that figures cover. Trials and judges' runs count only if the tags ask for them."""
    return Conditions().within(scope, run_column).only_real(scope.tags)


def check_length(tags: Sequence[str], *texts: str) -> None:
    """Raise PlayheadError if a user's filter is too long to fit in a query."""
    tags_length = sum(len(tag) + 20 for tag in tags)  # each tag also adds terms
    if tags_length + sum(map(len, texts)) > _MAX_FILTER_LENGTH:
        raise PlayheadError(
            f"the search and tags may have at most {_MAX_FILTER_LENGTH} characters together. Use fewer."
        )


def is_age(text: str) -> bool:
    """Return whether a time is given as an age such as `12h`, and therefore moves with the clock."""
    return bool(_AGE.fullmatch(text))


def parse_time(text: str) -> datetime:
    """Parse an age such as `12h`, or an ISO 8601 time, which is in UTC unless it names a zone."""
    try:
        if age := _AGE.fullmatch(text):
            amount, unit = age.groups()
            return now() - timedelta(**{_TIME_UNITS[unit]: int(amount)})
        # In a URL, the + of a zone such as +02:00 is decoded as a space.
        time = datetime.fromisoformat(re.sub(r"(?<=:\d\d) |(?<=\.\d{6}) ", "+", text))
    except (ValueError, OverflowError):
        raise PlayheadError(f"'{text}' is not a time. Write it as 30m, 12h, 7d or 2026-12-24T18:00Z.") from None
    if time.tzinfo is None:
        return time.replace(tzinfo=UTC)
    return time


def split_ids(ids: Sequence[str], batch_size: int) -> Iterator[Sequence[str]]:
    """Split ids into batches that each fit in one parameter, even if they are long labels."""
    longest = max((len(as_hex(text)) for text in ids), default=0)
    fitting = _MAX_PARAMETER_LENGTH // (longest + 4)  # quotes and a separator surround each id
    size = max(1, min(batch_size, fitting))
    for start in range(0, len(ids), size):
        yield ids[start : start + size]
