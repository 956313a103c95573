"""Collect what the recorder has read into a batch of rows, and write the batch to the store."""

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from datetime import UTC, date
from typing import Annotated, NamedTuple, Self, get_type_hints

import msgspec
from cachetools import LRUCache
from msgspec.structs import astuple, replace

from playhead.analysis.findings.analyzer import RunAnalyzer
from playhead.analysis.findings.tool_calls import ToolCounts
from playhead.analysis.linking.index import LinkRecord
from playhead.analysis.versions import PromptVersion
from playhead.formats.pieces import content_hash
from playhead.schemas import jsontext
from playhead.schemas.audit import AuditEntry
from playhead.schemas.exchange import Event, Exchange
from playhead.schemas.messages import Message, Part, TextPart, ToolCallPart
from playhead.schemas.readings import Reading
from playhead.schemas.routing import Attempt, StepRoute
from playhead.schemas.runs import RunSummary
from playhead.schemas.spending import SpendingRecord
from playhead.schemas.stats import VersionText
from playhead.schemas.steps import Step
from playhead.store.database import ClickHouse, Row, to_microseconds
from playhead.store.search import extract_event_texts, extract_texts, fold, index_piece, split_terms
from playhead.store.spending import write_records
from playhead.wire.mcp import parse_tool_outcome

_MAX_CACHED_RUN_DAYS = 2000
_MAX_CACHED_VERSIONS = 5000
_MAX_CACHED_TERMS = 200_000
_TERMS_OVERHEAD_PER_RUN = 10
_NO_ROUTE = StepRoute(reason="")


class RequestLayout(msgspec.Struct, frozen=True):
    """A request's body as its exchange's row holds it: everything except the pieces themselves."""

    gaps: tuple[bytes, ...]
    hashes: tuple[bytes, ...]
    digest: bytes


class StoredStep(msgspec.Struct, frozen=True):
    """Everything that is stored about one call."""

    exchange: Exchange
    """The exchange, without its request's body."""
    layout: RequestLayout
    reading: Reading
    link_record: LinkRecord | None
    """What later steps need in order to link to this one. None while the call is in flight."""

    @property
    def step(self) -> Step:
        return self.reading.step


class StoredRun(msgspec.Struct, frozen=True):
    """Everything that is stored about one run."""

    summary: RunSummary
    tools: Mapping[str, ToolCounts]
    opening: str
    """A digest of the opening request. Empty if there is none."""
    compared_with: tuple[str, ...] | None = None
    """The passing runs behind the summary's cause. None until the run has been explained."""

    @classmethod
    def from_analyzer(cls, analyzer: RunAnalyzer) -> Self:
        return cls(analyzer.summary(), analyzer.tools.counts, analyzer.opening_digest)


class WriteCache:
    """Remembers which pieces, versions and terms were written recently, so that later batches can leave them out.

    The cache is bounded. An evicted item is simply written again, and the table then drops the duplicate.
    """

    def __init__(self) -> None:
        self._pieces: LRUCache[tuple[str, date], set[bytes]] = LRUCache(_MAX_CACHED_RUN_DAYS)
        self._versions: LRUCache[tuple[str, date], bool] = LRUCache(_MAX_CACHED_VERSIONS)
        self._terms: LRUCache[tuple[str, date], set[bytes]] = LRUCache(
            _MAX_CACHED_TERMS, getsizeof=lambda terms: len(terms) + _TERMS_OVERHEAD_PER_RUN
        )

    def claim_pieces(self, run: str, day: date, hashes: Iterable[bytes]) -> set[bytes]:
        """Return the hashes that are new for this run and day, and remember them as written."""
        written = self._pieces.setdefault((run, day), set())
        new_hashes = set(hashes) - written
        written |= new_hashes
        return new_hashes

    def forget(self, runs: Collection[str]) -> None:
        """Forget what was written for runs whose rows may have been erased."""
        for cache in (self._pieces, self._terms):
            for key in [key for key in cache if key[0] in runs]:
                del cache[key]

    def claim_version(self, version_id: str, day: date) -> bool:
        """Return whether this version is new for this day, and remember it as written."""
        is_new = (version_id, day) not in self._versions
        self._versions[version_id, day] = True
        return is_new

    def claim_terms(self, run: str, day: date, terms: set[bytes]) -> set[bytes]:
        """Return the terms that are new for this run and day, and remember them as written."""
        written = self._terms.pop((run, day), set())  # the cache measures a set only when it is put in
        new_terms = terms - written
        written |= new_terms
        if len(written) < _MAX_CACHED_TERMS // 4:  # one run must not push out all others
            self._terms[run, day] = written
        return new_terms


class Batch:
    """Rows that are written to the store together."""

    def __init__(self, cache: WriteCache | None = None) -> None:
        self.size = 0
        """The bytes of the new pieces."""
        self.steps: dict[str, StoredStep] = {}
        """By id. A later state of a step replaces an earlier one."""
        self.completed: dict[str, tuple[Reading, LinkRecord]] = {}
        """By id: the steps of earlier batches whose late results have arrived."""
        self.events: list[Event] = []
        self.audit_entries: list[AuditEntry] = []
        self.spending: list[SpendingRecord] = []
        self.stale_runs: set[str] = set()
        """Runs whose summaries must be written again although they have nothing new in this batch."""
        self._cache = cache or WriteCache()
        self._pieces: list[_PieceRow] = []
        self._versions: dict[tuple[date, str], _VersionRow] = {}
        self._reindexed_steps: list[_StepRow] = []
        self._folded_texts: defaultdict[tuple[str, date], list[bytes]] = defaultdict(list)  # by run and day

    @property
    def readings(self) -> list[Reading]:
        """The readings of all steps that this batch adds or completes."""
        completed = [reading for reading, _ in self.completed.values()]
        return completed + [stored.reading for stored in self.steps.values()]

    def add_piece(self, run: str, day: date, piece_hash: bytes, piece: bytes, texts: Iterable[str]) -> None:
        """Add a piece of a request, with the texts by which a search should find it."""
        text = index_piece(piece, texts)
        self._pieces.append(_PieceRow(run, day, piece_hash, body=piece, words=text.copied, quoted=text.in_place))
        self._folded_texts[run, day].append(text.whole)
        self.size += len(piece)

    def add_search_texts(self, run: str, day: date, texts: Iterable[str]) -> None:
        """Make texts searchable that are in no request. They are stored as a piece without a body."""
        words = fold("\n".join(texts)).strip()
        if not words:
            return
        self._pieces.append(_PieceRow(run, day, content_hash(b"words\0" + words), body=b"", words=words, quoted=[]))
        self._folded_texts[run, day].append(words)
        self.size += len(words)

    def add_long_result(self, reading: Reading, exchange: Exchange) -> None:
        """Make the whole of a tool's result searchable, if its step holds only the start."""
        step = reading.step
        wire = reading.facts.wire
        if not (step.tool and wire and wire.is_clipped and exchange.response):
            return
        if outcome := parse_tool_outcome(step.tool.seen, exchange.response.body):
            message = Message("tool", (TextPart(outcome.text),))
            self.add_search_texts(step.run, utc_day(step), extract_texts(message))

    def add_event_texts(self, event: Event) -> None:
        """Make an event searchable. `write` does this for the batch's own events."""
        if event.run:
            self.add_search_texts(event.run, event.time.astimezone(UTC).date(), extract_event_texts(event))

    def add_version(self, day: date, version_id: str, version: PromptVersion) -> None:
        if (day, version_id) not in self._versions:
            text = jsontext.dumps(VersionText(version.system, version.tools))
            self._versions[day, version_id] = _VersionRow(day, version_id, text)

    def complete_step(self, reading: Reading, link_record: LinkRecord) -> None:
        """Replace a step whose result has arrived on a later call. Its exchange stays as it is."""
        step_id = reading.step.id
        if stored := self.steps.get(step_id):
            self.steps[step_id] = replace(stored, reading=reading, link_record=link_record)
        else:
            self.completed[step_id] = reading, link_record

    def add_reindexed_step(self, reading: Reading, link_record: LinkRecord | None, old_version: int) -> None:
        """Replace a step's row. Its version rises by only one, so the linker does not take it for a recent step."""
        self._reindexed_steps.append(self._build_searchable_step_row(reading, link_record, old_version + 1))

    def write(
        self,
        database: ClickHouse,
        runs: Iterable[StoredRun],
        version: int,
        announce: Callable[[], None] = lambda: None,
    ) -> None:
        """Insert the batch's rows and the summaries of these runs, all with this row version.

        Each table is written before the tables that refer to its rows, so a crash in between leaves no dangling
        reference. `announce` tells other recorders about the batch. It is called before the summaries are written, so
        that another recorder cannot write a summary that is older than these and yet has a higher version.
        """
        step_rows = self._build_step_rows(version)
        for event in self.events:
            self.add_event_texts(event)
        _insert(database, "terms", _TermsRow, self._build_terms_rows())
        _insert(database, "pieces", _PieceRow, self._pieces)
        exchange_rows = [_build_exchange_row(stored, version) for stored in self.steps.values()]
        _insert(database, "exchanges", _ExchangeRow, exchange_rows)
        _insert(database, "versions", _VersionRow, list(self._versions.values()))
        _insert(database, "steps", _StepRow, step_rows)
        _insert(database, "audit_log", _AuditRow, [_build_audit_row(entry) for entry in self.audit_entries])
        write_records(database, self.spending)
        _insert(database, "events", _EventRow, [_build_event_row(event) for event in self.events])
        announce()
        write_runs(database, [(run, version) for run in runs])

    def _build_step_rows(self, version: int) -> list["_StepRow"]:
        rows = [
            self._build_searchable_step_row(stored.reading, stored.link_record, version)
            for stored in self.steps.values()
        ]
        for step_id, (reading, link_record) in self.completed.items():
            if step_id not in self.steps:
                rows.append(self._build_searchable_step_row(reading, link_record, version))
        return rows + self._reindexed_steps

    def _build_searchable_step_row(self, reading: Reading, link_record: LinkRecord | None, version: int) -> "_StepRow":
        """Build a step's row, and add its words to the terms of its run."""
        row = _build_step_row(reading, link_record, version)
        self._folded_texts[row.run, utc_day(reading.step)].append(row.words)
        return row

    def _build_terms_rows(self) -> list["_TermsRow"]:
        rows = []
        for (run, day), texts in self._folded_texts.items():
            if new_terms := self._cache.claim_terms(run, day, split_terms(b" ".join(texts))):
                rows.append(_TermsRow(run, day, b" ".join(sorted(new_terms))))
        return rows


def write_runs(database: ClickHouse, runs: Iterable[tuple[StoredRun, int]]) -> None:
    """Insert summaries, each with its row version."""
    _insert(database, "runs", _RunRow, [_build_run_row(run, version) for run, version in runs])


def utc_day(call: Exchange | Step) -> date:
    """Return the day on which a call began, which is the partition that holds its rows."""
    return call.started_at.astimezone(UTC).date()


# The rows of each table. Every field is annotated with its column's type in ClickHouse.

_Text = Annotated[str, "String"]
_Bytes = Annotated[bytes, "String"]
_Name = Annotated[str, "LowCardinality(String)"]
_Day = Annotated[date, "Date"]
_Time = Annotated[int, "DateTime64(6, 'UTC')"]  # in microseconds
_RowVersion = Annotated[int, "UInt64"]
_Hash = Annotated[bytes, "FixedString(16)"]
_Tags = Annotated[dict[str, str], "Map(String, String)"]
_OptionalFloat = Annotated[float | None, "Nullable(Float64)"]
_OptionalCount = Annotated[int | None, "Nullable(UInt64)"]


class _TermsRow(NamedTuple):
    """A row of `terms`."""

    run: _Text
    day: _Day
    terms: _Bytes


class _PieceRow(NamedTuple):
    """A row of `pieces`."""

    run: _Text
    day: _Day
    hash: _Hash
    body: _Bytes
    words: _Bytes
    quoted: Annotated[list[tuple[int, int]], "Array(Tuple(UInt32, UInt32))"]


class _ExchangeRow(NamedTuple):
    """A row of `exchanges`."""

    run: _Text
    ts: _Time
    id: _Text
    version: _RowVersion
    exchange: _Bytes
    request_gaps: Annotated[tuple[bytes, ...], "Array(String)"]
    request_pieces: Annotated[tuple[bytes, ...], "Array(FixedString(16))"]
    request_digest: _Hash
    response: _Bytes


class _VersionRow(NamedTuple):
    """A row of `versions`."""

    day: _Day
    id: _Text
    setup: _Bytes


class _StepRow(NamedTuple):
    """A row of `steps`. `step` holds the whole step, and most other columns copy its fields for queries."""

    run: _Text
    ts: _Time
    id: _Text
    version: _RowVersion
    kind: _Name
    upstream: _Name
    model: _Name
    module: _Name
    status: Annotated[int | None, "Nullable(UInt16)"]
    error: _Name
    latency_ms: _OptionalFloat
    first_token_ms: _OptionalFloat
    input_tokens: _OptionalCount
    output_tokens: _OptionalCount
    cost_usd: _OptionalFloat
    step: _Bytes
    words: _Bytes
    ending: _Bytes
    facts: _Bytes
    api: _Name
    requested_model: _Name
    setup: _Name
    tags: _Tags
    policy: _Name
    rule: _Name
    attempts: Annotated[list[Row], "Array(Tuple(String, String, String, Nullable(Float64)))"]


class _EventRow(NamedTuple):
    """A row of `events`."""

    run: _Text
    ts: _Time
    id: _Text
    kind: _Name
    data: _Bytes


class _AuditRow(NamedTuple):
    """A row of `audit_log`."""

    ts: _Time
    id: _Text
    author: _Text
    action: _Name
    target: _Text
    project: _Name
    detail: _Text


class _RunRow(NamedTuple):
    """A row of `runs`."""

    id: _Text
    version: _RowVersion
    ts: _Time
    status: _Name
    quiet_at: Annotated[int | None, "Nullable(DateTime64(6, 'UTC'))"]
    replay_of: _Text
    tags: _Tags
    summary: _Bytes
    cause: _Text
    tools: Annotated[list[Row], "Array(Tuple(String, UInt32, UInt32, UInt32, UInt32, UInt32))"]
    attention: _Name
    opening: _Text
    is_explained: Annotated[bool, "Bool"]
    compared_with: Annotated[tuple[str, ...], "Array(String)"]


def _insert(database: ClickHouse, table: str, row_type: type, rows: Sequence[Row]) -> None:
    database.insert(table, _get_column_types(row_type), rows)


@functools.cache
def _get_column_types(row_type: type) -> dict[str, str]:
    annotations = get_type_hints(row_type, include_extras=True)
    return {column: annotation.__metadata__[0] for column, annotation in annotations.items()}


def _build_exchange_row(stored: StoredStep, version: int) -> _ExchangeRow:
    exchange = stored.exchange
    response_body = b""
    if exchange.response:
        response_body = exchange.response.body
        exchange = replace(exchange, response=replace(exchange.response, body=b""))
    return _ExchangeRow(
        run=stored.step.run,
        ts=to_microseconds(stored.step.started_at),
        id=stored.step.id,
        version=version,
        exchange=jsontext.dumps(exchange),
        request_gaps=stored.layout.gaps,
        request_pieces=stored.layout.hashes,
        request_digest=stored.layout.digest,
        response=response_body,
    )


def _build_step_row(reading: Reading, link_record: LinkRecord | None, version: int) -> _StepRow:
    step = reading.step
    route = step.route or _NO_ROUTE
    routed_attempts = step.attempts if route.rule else ()
    return _StepRow(
        run=step.run,
        ts=to_microseconds(step.started_at),
        id=step.id,
        version=version,
        kind=step.kind,
        upstream=step.upstream or "",
        model=_column_text(step.model),
        module=step.module or "",
        status=step.status,
        error=step.error.kind if step.error else "",
        latency_ms=step.latency_ms,
        first_token_ms=step.first_token_ms,
        input_tokens=step.usage.input_tokens,
        output_tokens=step.usage.output_tokens,
        cost_usd=step.cost_usd,
        step=jsontext.dumps_for_sql(step),
        words=_fold_step_text(step),
        ending=msgspec.msgpack.encode(link_record) if link_record else b"",
        facts=jsontext.dumps_for_sql(reading.facts),
        api=step.api or "",
        requested_model=_column_text(step.requested_model),
        setup=step.version or "",
        tags=step.tags,
        policy=_column_text(route.policy),
        rule=_column_text(route.rule),
        attempts=[_build_attempt_tuple(attempt) for attempt in routed_attempts],
    )


def _build_attempt_tuple(attempt: Attempt) -> Row:
    error_kind = attempt.error.kind if attempt.error else ""
    return _column_text(attempt.target), _column_text(attempt.model), _column_text(error_kind), attempt.latency_ms


def _fold_step_text(step: Step) -> bytes:
    """Return the searchable text of a step's response, error and tool call."""
    texts = [step.text, step.reasoning, step.refusal]
    calls = [ToolCallPart(call.id, call.name, call.arguments) for call in step.tool_calls]
    if step.error:
        texts.append(step.error.message)
    if step.tool:
        texts.append(step.tool.result)
        calls.append(ToolCallPart(None, step.tool.name, step.tool.arguments))
    parts: list[Part] = [TextPart(text) for text in texts if text]
    message = Message("assistant", (*parts, *calls))
    return fold("\n".join(extract_texts(message)))


def _build_event_row(event: Event) -> _EventRow:
    return _EventRow(event.run or "", to_microseconds(event.time), event.id, event.kind, jsontext.dumps(event.data))


def _build_audit_row(entry: AuditEntry) -> _AuditRow:
    time = to_microseconds(entry.time)
    return _AuditRow(time, entry.id, entry.by, entry.action, entry.target, entry.project, entry.detail)


def _build_run_row(stored: StoredRun, version: int) -> _RunRow:
    run = stored.summary
    return _RunRow(
        id=run.id,
        version=version,
        ts=to_microseconds(run.started_at),
        status=run.status,
        quiet_at=to_microseconds(run.quiet_at) if run.quiet_at else None,
        replay_of=run.replay_of or "",
        tags=run.tags,
        summary=jsontext.dumps_for_sql(run),
        cause=run.cause.signature if run.cause else "",
        tools=[(_column_text(name), *astuple(counts)) for name, counts in stored.tools.items()],
        attention=run.attention.kind if run.attention else "",
        opening=stored.opening,
        is_explained=stored.compared_with is not None,
        compared_with=stored.compared_with or (),
    )


def _column_text(text: str | None) -> str:
    """Make text from traffic fit a string column, which holds neither None nor lone surrogates."""
    return jsontext.replace_surrogates(text or "")
