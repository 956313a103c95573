from playhead.replay.progress_file import SpendingLedger, append_progress


def test_a_ledger_counts_what_others_append_and_waits_for_half_a_line(tmp_path):
    path = tmp_path / "progress.jsonl"
    ledger = SpendingLedger(path)
    assert ledger.spent == 0
    SpendingLedger(path).note_spending(2.0, 1)
    append_progress(path, {"run": "a"})
    with path.open("ab", buffering=0) as file:
        file.write(b'\n{"spent": 0.')
        assert ledger.spent == 2
        file.write(b"5}")
    assert (ledger.spent, ledger.unknown_calls) == (2.5, 1)
