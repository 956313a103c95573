"""Rows on their way into the store, and the order in which they go."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from datetime import UTC, date

import msgspec
from msgspec.structs import astuple, replace

from playhead.analysis.findings.tool_calls import ToolCounts
from playhead.analysis.linking.index import LinkRecord
from playhead.analysis.versions import PromptVersion
from playhead.formats.pieces import digest
from playhead.schemas import jsontext
from playhead.schemas.exchange import Event, Exchange
from playhead.schemas.messages import Message, Part, TextPart, ToolCallPart
from playhead.schemas.readings import Reading
from playhead.schemas.runs import RunSummary, Step
from playhead.schemas.stats import VersionText
from playhead.store.database import ClickHouse, Row, microseconds
from playhead.store.search import TermCache, folded, placed, texts_in_event, texts_of
from playhead.wire.mcp import outcome_in

_TIME = "DateTime64(6, 'UTC')"
_NAME = "LowCardinality(String)"
_KEY = {"run": "String", "ts": _TIME, "id": "String"}
_PIECES = {"run": "String", "day": "Date", "hash": "FixedString(16)", "body": "String", "words": "String"} | {
    "quoted": "Array(Tuple(UInt32, UInt32))"
}
_TERMS = {"run": "String", "day": "Date", "terms": "String"}
_EXCHANGES = _KEY | {
    "version": "UInt64",
    "exchange": "String",
    "request_gaps": "Array(String)",
    "request_pieces": "Array(FixedString(16))",
    "request_digest": "FixedString(16)",
    "response": "String",
}
_STEPS = (
    _KEY
    | {"version": "UInt64", "kind": _NAME, "upstream": _NAME, "model": _NAME, "module": _NAME}
    | {"status": "Nullable(UInt16)", "error": _NAME}
    | {"latency_ms": "Nullable(Float64)", "first_token_ms": "Nullable(Float64)"}
    | {"input_tokens": "Nullable(UInt64)", "output_tokens": "Nullable(UInt64)", "cost_usd": "Nullable(Float64)"}
    | {"step": "String", "words": "String", "ending": "String", "facts": "String"}
    | {"api": _NAME, "requested_model": _NAME, "setup": _NAME, "tags": "Map(String, String)"}
    | {"policy": _NAME, "rule": _NAME, "attempts": "Array(Tuple(String, String, String, Nullable(Float64)))"}
)
_EVENTS = _KEY | {"kind": _NAME, "data": "String"}
_RUNS = {"id": "String", "version": "UInt64", "ts": _TIME, "status": _NAME, "quiet_at": f"Nullable({_TIME})"} | {
    "replay_of": "String",
    "tags": "Map(String, String)",
    "summary": "String",
    "cause": "String",
    "tools": "Array(Tuple(String, UInt32, UInt32, UInt32, UInt32, UInt32))",
    "attention": _NAME,
}
_VERSIONS = {"day": "Date", "id": "String", "setup": "String"}


class Layout(msgspec.Struct, frozen=True):
    """A request body as an exchange's row holds it: all but the pieces themselves."""

    gaps: tuple[bytes, ...]
    hashes: tuple[bytes, ...]
    digest: bytes


class StoredStep(msgspec.Struct, frozen=True):
    exchange: Exchange  # without its request's body
    layout: Layout
    reading: Reading
    ending: LinkRecord | None

    @property
    def step(self) -> Step:
        return self.reading.step


class StoredRun(msgspec.Struct, frozen=True):
    summary: RunSummary
    tools: Mapping[str, ToolCounts]


def day_of(call: Exchange | Step) -> date:
    return call.started_at.astimezone(UTC).date()


class Batch:
    def __init__(self, vocabulary: TermCache | None = None) -> None:
        self.size = 0  # the bytes of its pieces
        self.steps: dict[str, StoredStep] = {}  # a later state of a step replaces an earlier one
        self.completed: dict[str, tuple[Reading, LinkRecord]] = {}  # steps of earlier batches, whose results have come
        self.events: list[Event] = []
        self.touched: set[str] = set()  # other runs whose summary is to be written again
        self._pieces: list[Row] = []
        self._versions: dict[tuple[date, str], Row] = {}
        self._read_again: list[tuple[Reading, LinkRecord | None, int]] = []
        self._vocabulary = vocabulary or TermCache()
        self._words: defaultdict[tuple[str, date], list[bytes]] = defaultdict(list)  # by run and day

    def add_piece(self, run: str, day: date, hash: bytes, piece: bytes, texts: Iterable[str]) -> None:
        beside, quoted, words = placed(piece, texts)
        self._pieces.append((run, day, hash, piece, beside, quoted))
        self._words[run, day].append(words)
        self.size += len(piece)

    def add_words(self, run: str, day: date, texts: Iterable[str]) -> None:
        """Makes texts findable that no request has. They get a piece with no body, which nothing else names."""
        if words := folded("\n".join(texts)).strip():
            self._pieces.append((run, day, digest(b"words\0" + words), b"", words, []))
            self._words[run, day].append(words)
            self.size += len(words)

    def add_long_result(self, reading: Reading, exchange: Exchange) -> None:
        """A step has only the start of a tool's long result."""
        step, wire = reading.step, reading.facts.wire
        if step.tool and wire and wire.is_clipped and exchange.response:
            outcome = outcome_in(step.tool.seen, exchange.response.body)
            said = Message("tool", (TextPart(outcome.text if outcome else ""),))
            self.add_words(step.run, day_of(step), texts_of(said))

    def add_words_of(self, event: Event) -> None:
        if event.run:
            self.add_words(event.run, event.time.astimezone(UTC).date(), texts_in_event(event))

    def add_version(self, day: date, id: str, setup: PromptVersion) -> None:
        if (day, id) not in self._versions:
            self._versions[day, id] = day, id, jsontext.dumps(VersionText(setup.system, setup.tools))

    def complete(self, reading: Reading, ending: LinkRecord) -> None:
        """Replaces a step whose result has come on a later call. Its exchange stays as it was."""
        if stored := self.steps.get(reading.step.id):
            self.steps[reading.step.id] = replace(stored, reading=reading, ending=ending)
        else:
            self.completed[reading.step.id] = reading, ending

    @property
    def readings(self) -> list[Reading]:
        return [*(reading for reading, _ in self.completed.values()), *(one.reading for one in self.steps.values())]

    def read_again(self, reading: Reading, ending: LinkRecord | None, version: int) -> None:
        """Replaces a step's row of this version, without making it one of the latest, which the linker remembers."""
        self._read_again.append((reading, ending, version + 1))

    def write(
        self, database: ClickHouse, runs: Iterable[StoredRun], version: int, announce: Callable[[], None] = lambda: None
    ) -> None:
        """Each table goes before those that name its rows, so that a crash in between leaves nothing dangling.

        `announce` comes before the summaries, so that no other recorder's can be older and have the higher version.
        """
        steps = self._step_rows(version)
        for event in self.events:
            self.add_words_of(event)
        terms = ((*key, self._vocabulary.new_in(*key, b" ".join(words))) for key, words in self._words.items())
        database.insert("terms", _TERMS, [row for row in terms if row[-1]])
        database.insert("pieces", _PIECES, self._pieces)
        database.insert("exchanges", _EXCHANGES, [_exchange_row(stored, version) for stored in self.steps.values()])
        database.insert("versions", _VERSIONS, list(self._versions.values()))
        database.insert("steps", _STEPS, steps)
        database.insert("events", _EVENTS, [_event_row(event) for event in self.events])
        announce()
        database.insert("runs", _RUNS, [_run_row(run, version) for run in runs])

    def _step_rows(self, version: int) -> list[Row]:
        rows, taken = [], [(stored.reading, stored.ending, version) for stored in self.steps.values()]
        taken += [(*pair, version) for id, pair in self.completed.items() if id not in self.steps]
        for reading, ending, its_version in (*taken, *self._read_again):
            step, words = reading.step, _words_of(reading.step)
            self._words[step.run, day_of(step)].append(words)
            rows.append(_step_row(reading, ending, its_version, words))
        return rows


def _key(step: Step) -> Row:
    return step.run, microseconds(step.started_at), step.id


def _exchange_row(stored: StoredStep, version: int) -> Row:
    response, layout = stored.exchange.response, stored.layout
    bare = jsontext.dumps(replace(stored.exchange, response=response and replace(response, body=b"")))
    reply = response.body if response else b""
    return (*_key(stored.step), version, bare, layout.gaps, layout.hashes, layout.digest, reply)


def _words_of(step: Step) -> bytes:
    texts = (step.text, step.reasoning, step.refusal, step.error and step.error.message, step.tool and step.tool.result)
    said: tuple[Part, ...] = (
        *(TextPart(text) for text in texts if text),
        *(ToolCallPart(call.id, call.name, call.arguments) for call in step.tool_calls),
        *([ToolCallPart(None, step.tool.name, step.tool.arguments)] if step.tool else []),
    )
    return folded("\n".join(texts_of(Message("assistant", said))))


def _step_row(reading: Reading, ending: LinkRecord | None, version: int, words: bytes) -> Row:
    step = reading.step
    return (
        *_key(step),
        version,
        *(step.kind, step.upstream or "", jsontext.replace_surrogates(step.model or ""), step.module or ""),
        *(step.status, step.error.kind if step.error else "", step.latency_ms, step.first_token_ms),
        *(step.usage.input_tokens, step.usage.output_tokens, step.cost_usd),
        jsontext.dumps_for_sql(step),
        words,
        msgspec.msgpack.encode(ending) if ending else b"",
        jsontext.dumps_for_sql(reading.facts),
        *(step.api or "", jsontext.replace_surrogates(step.requested_model or ""), step.version or "", step.tags),
        *_way(step),
    )


def _way(step: Step) -> Row:
    policy, rule = (step.route.policy, step.route.rule) if step.route else (None, None)
    attempts = [
        (
            *(
                jsontext.replace_surrogates(name or "")
                for name in (one.target, one.model, one.error and one.error.kind)
            ),
            one.latency_ms,
        )
        for one in (step.attempts if rule else ())
    ]
    return jsontext.replace_surrogates(policy or ""), jsontext.replace_surrogates(rule or ""), attempts


def _event_row(event: Event) -> Row:
    return event.run or "", microseconds(event.time), event.id, event.kind, jsontext.dumps(event.data)


def _run_row(stored: StoredRun, version: int) -> Row:
    run = stored.summary
    return (
        *(run.id, version, microseconds(run.started_at), run.status, run.quiet_at and microseconds(run.quiet_at)),
        *(run.replay_of or "", run.tags, jsontext.dumps_for_sql(run), run.cause.signature if run.cause else ""),
        [(jsontext.replace_surrogates(name), *astuple(counts)) for name, counts in stored.tools.items()],
        run.attention.kind if run.attention else "",
    )
