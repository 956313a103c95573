"""The journal's files: merging, sealing, damage and a full disk."""

import errno

import pytest

from playhead.config.home import Home
from playhead.journal import frames, writer
from playhead.journal.entries import EndEntry, RequestEntry, ResponseEntry
from playhead.journal.folder import JournalFolder
from playhead.journal.reader import JournalReader
from playhead.journal.writer import JournalWriter
from playhead.schemas.errors import PlayheadError
from support.builders import exchange
from support.http import wait_for
from support.journals import pending


@pytest.fixture
def home(tmp_path):
    return Home(tmp_path)


@pytest.fixture
def folder(home):
    return JournalFolder(home.journal)


def consume(folder):
    """Read and acknowledge the journal, and return the ids of its entries as one string."""
    reader = JournalReader(folder)
    ids = [entry.id for _, entry, _ in reader.read() if isinstance(entry, EndEntry)]
    reader.acknowledge(set())
    return "".join(ids)


def journal_files(home):
    return sorted(home.journal.glob("*/*.log"))


def write_entries(home, ids):
    """Write an entry for each id, and return the path of the file."""
    with JournalWriter(home) as journal:
        for id in ids:
            journal.append(EndEntry(id))
    return journal_files(home)[0]


def test_writers_are_merged_by_time_and_leave_nothing_behind(home, folder):
    with JournalWriter(home) as one, JournalWriter(home) as other:
        for journal, id in zip([one, other, other, one], "abcd", strict=True):
            journal.append(EndEntry(id))
        assert pending(folder) == 4
        assert consume(folder) == "abcd"
        assert pending(folder) == 0
        assert consume(folder) == ""
        one.append(EndEntry("e"))
    assert consume(folder) == "e"
    assert [path.name for path in home.journal.iterdir()] == ["acknowledged.json"]


def test_what_was_not_acknowledged_is_read_again(home, folder):
    write_entries(home, "ab")
    assert len(list(JournalReader(folder).read())) == 3
    assert consume(folder) == "ab"


@pytest.mark.parametrize(("setting", "value"), [("SEAL_BYTES", 1), ("SEAL_SECONDS", 0.01)])
def test_a_living_writers_files_are_sealed_and_removed(home, folder, monkeypatch, setting, value):
    monkeypatch.setattr(writer, setting, value)
    with JournalWriter(home) as journal:
        for id in "ab":
            journal.append(EndEntry(id))
            assert consume(folder) == id
            wait_for(lambda: not consume(folder) and not journal_files(home))


def test_a_call_in_flight_is_pending_only_once_its_writer_is_gone(home, folder):
    with JournalWriter(home) as journal:
        journal.append(RequestEntry(exchange(b"")))
        assert pending(folder) == 0
    assert pending(folder) == 1


def test_a_damaged_byte_costs_only_its_own_entry(home, folder):
    size = len(frames.pack(EndEntry("a"), 0))
    for at in range(size):
        path = write_entries(home, "abc")
        damaged = bytearray(path.read_bytes())
        damaged[len(frames.FILE_START) + size + at] ^= 0x55
        path.write_bytes(damaged)
        assert consume(folder) == "ac"
    assert [path.stat().st_size for path in folder.damaged.iterdir()] == [size] * size


@pytest.mark.parametrize("lost", [1, 30, 90])
def test_an_entry_that_has_lost_bytes_does_not_take_the_next_with_it(home, folder, lost):
    path = write_entries(home, ["a", "b" * 100, "c"])
    path.write_bytes(path.read_bytes().replace(b"b" * 100, b"b" * (100 - lost)))
    assert consume(folder) == "ac"


def test_a_frame_inside_an_incomplete_entrys_body_is_ignored(home, folder):
    with JournalWriter(home) as journal:
        journal.append(RequestEntry(exchange(bytes(frames.pack(EndEntry("forged"), 0)) + bytes(200))))
    journal_files(home)[0].write_bytes(journal_files(home)[0].read_bytes()[:-100])
    assert consume(folder) == ""


def test_an_incomplete_entry_is_waited_for_while_its_writer_lives(home, folder):
    with JournalWriter(home) as journal:
        journal.append(EndEntry("a"))
        frame = frames.pack(EndEntry("b"), 0)
        with journal_files(home)[0].open("ab", buffering=0) as file:
            file.write(frame[:-2])
            assert consume(folder) == "a"
            file.write(frame[-2:])
            assert consume(folder) == "b"
    assert not folder.damaged.exists()


def test_an_incomplete_entry_is_set_aside_once_its_writer_is_gone(home, folder):
    path = write_entries(home, "ab")
    path.write_bytes(path.read_bytes()[: -len(frames.pack_seal(0)) - 2])
    assert consume(folder) == "a"
    assert len(list(folder.damaged.iterdir())) == 1


def test_a_newer_journal_is_left_alone(home, folder):
    path = write_entries(home, "a")
    path.write_bytes(path.read_bytes().replace(b"journal 0001", b"journal 0002"))
    with pytest.raises(PlayheadError, match="newer Playhead"):
        consume(folder)
    assert path.exists()


def test_a_full_disk_drops_calls_counts_them_and_damages_nothing(home, folder, monkeypatch):
    def full(file, data):
        file.write(data[:5])
        raise OSError(errno.ENOSPC, "No space left on device")

    with JournalWriter(home) as journal:
        journal.append(EndEntry("a"))
        with monkeypatch.context() as patch:
            patch.setattr(writer, "_write_all", full)
            for call in (exchange(b""), exchange(b"")):
                journal.append(RequestEntry(call))
                journal.append(ResponseEntry(call.id, 1.0))
        journal.append(EndEntry("b"))
    assert consume(folder) == "ab"
    assert folder.drops().count == 2
    assert not folder.damaged.exists()
