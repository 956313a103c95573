"""Seeded mutations of streams, tapes and journal files. PLAYHEAD_TEST_FUZZ multiplies their number."""

import json
import logging
import os
import random
import re
import shutil
from pathlib import Path

import pytest

from playhead.analysis.runs import read_run
from playhead.analysis.transcript import build_transcript
from playhead.formats.tape import read_tape
from playhead.journal import frames
from playhead.journal.capture import Capture
from playhead.journal.entries import EventEntry, ImportEntry
from playhead.journal.folder import JournalFolder
from playhead.journal.reader import Backlog, JournalReader
from playhead.journal.scrub import Scrubber
from playhead.schemas import jsontext
from playhead.schemas.errors import PlayheadError
from playhead.schemas.exchange import now
from playhead.schemas.settings import Config
from playhead.store.database import to_microseconds
from playhead.wire.providers.registry import PROVIDERS, detect_api
from support.builders import Entries, exchange, recording_of, save_tape
from support.http import Seen
from support.provider import model, question

ROUNDS = int(os.environ.get("PLAYHEAD_TEST_FUZZ", 1))
FIXTURES = Path(__file__).parents[1] / "formats" / "1"
PATHS = ["/chat/completions", "/responses", "/v1/messages", "/models/m:streamGenerateContent"]
VALUE = re.compile(rb'"(?:[^"\\]|\\.)*"(?!\s*:)|-?\d[\d.]*|null|true|false|\[[^\[\]]*\]|\{[^{}]*\}')
ODD_VALUES = [
    b"null",
    b"true",
    b"-1",
    b"1.5",
    b"1e999",
    b"9" * 30,
    b"9" * 5000,
    b'""',
    b'"\\ud83d"',
    b'"\\u0000"',
    b"[]",
    b"{}",
    b"[null]",
    b"[[]]",
    b"[{}]",
    b'{"a":1}',
    b'"9999-12-31T23:59:59Z"',
    b"[" * 600 + b"]" * 600,
    b"NaN",
    b"4294967296",
]
ODD_BYTES = [b"\n", b"\r", b"\n\n", b"\0", b"\xff", b"data:", b"data: [DONE]\n\n", b"\xf5PHJ", b'"', b"\xef\xbb\xbf"]


def mutate(data, rng, json_share=0.7, line_share=0.3):
    """Apply a few random changes: replace a JSON value, move a line, or splice in odd bytes."""
    for _ in range(rng.choice([1, 1, 2, 4])):
        start = rng.randrange(len(data) + 1)
        end = start + rng.choice([0, 1, 8, 200])
        lines = data.splitlines(keepends=True)
        value = VALUE.search(data, start) if rng.random() < json_share else None
        if value:
            data = data[: value.start()] + rng.choice(ODD_VALUES) + data[value.end() :]
        elif lines and rng.random() < line_share:
            lines.insert(rng.randrange(len(lines)), rng.choice(lines))
            del lines[rng.randrange(len(lines))]
            data = b"".join(lines)
        else:
            replacement = rng.choice([*ODD_BYTES, b"", rng.randbytes(4), data[start:end] * 2])
            data = data[:start] + replacement + data[end:]
    return data


def show_run(recording):
    """Do what a page or a command does with a run."""
    run = read_run(recording, Config(), now())
    jsontext.dumps([run, build_transcript(run, recording)])
    return run


@pytest.fixture(autouse=True)
def no_error_is_only_logged(caplog):
    yield
    assert [record.exc_text for record in caplog.get_records("call") if record.levelno >= logging.ERROR] == []


@pytest.mark.parametrize("path", PATHS)
def test_any_stream_in_any_chunks_is_recorded_exactly_and_can_be_read(path):
    bodies = [question(stream=True, stream_options={}, tools=tools) for tools in ([], [{}])]
    streams = [b"".join(model(Seen(None, json.dumps(body).encode(), path=path))[2]) for body in bodies]
    streams = [re.sub(rb"_[0-9a-f]{12,}", b"_1", stream) for stream in streams]
    for seed in range(150 * ROUNDS):
        rng = random.Random(seed)
        entries = Entries()
        opened = exchange(bodies[0], path=path)
        stream = mutate(rng.choice(streams), rng)
        capture = Capture(entries, Scrubber(), opened.id, 2**20, PROVIDERS[detect_api(opened.request)].terminal_pattern)
        capture.open(opened)
        capture.start(200, ())
        cuts = sorted(rng.randrange(len(stream) + 1) for _ in range(5))
        for start, end in zip([0, *cuts], [*cuts, None], strict=True):
            capture.feed(stream[start:end])
        capture.close()
        [kept] = entries.exchanges()
        assert kept.response.body == stream, seed
        usage = show_run(recording_of(kept)).usage
        assert all(0 <= (count or 0) < 2**63 for count in (usage.input_tokens, usage.output_tokens)), seed


def test_a_tape_is_refused_with_its_line_or_can_be_shown_stored_and_written_again(tmp_path):
    original = (FIXTURES / "tape.jsonl").read_bytes()
    path = tmp_path / "tape.jsonl"
    accepted = 0
    for seed in range(300 * ROUNDS):
        path.write_bytes(mutate(original, random.Random(seed), json_share=0.9))
        try:
            recording = read_tape(path)
        except PlayheadError as error:
            assert "line" in str(error), seed  # noqa: PT017
            continue
        accepted += 1
        assert all(to_microseconds(step.ended_at) > 0 for step in show_run(recording).steps), seed
        for entry in [*(ImportEntry("a", call) for call in recording.exchanges()), *map(EventEntry, recording.events)]:
            frames.pack(entry, 0)
        save_tape(recording, path)
        assert list(read_tape(path).exchanges()) == list(recording.exchanges()), seed
    assert accepted > 15


def test_damage_to_a_journal_file_costs_only_the_entries_that_it_touches(tmp_path):
    def entries_in(data):
        shutil.rmtree(tmp_path)
        folder.writer_folder("w").mkdir(parents=True)
        folder.file_path("w", 1).write_bytes(data)
        Backlog(folder).pending()
        return [entry for _, entry, _ in JournalReader(folder).read() if entry]

    folder = JournalFolder(tmp_path)
    original = (FIXTURES / "journal.log").read_bytes()
    with (FIXTURES / "journal.log").open("rb") as file:
        entry_frames = [frame for frame in frames.walk(file, 0, len(original), True) if frame.kind != frames.SEAL]
    entries = entries_in(original)
    start = len(frames.FILE_START)
    end = entry_frames[-1].end

    for seed in range(200 * ROUNDS):
        damaged = mutate(original[start:end], random.Random(seed), json_share=0, line_share=0)
        data = original[:start] + damaged + original[end:]
        found = entries_in(data)
        for frame, entry in zip(entry_frames, entries, strict=True):
            is_intact = original[frame.start : frame.end] in data
            assert (entry in found) == is_intact, seed
