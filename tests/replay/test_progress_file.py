from playhead.replay.progress_file import ProgressLedger, append_progress


def test_a_ledger_counts_what_others_append_and_waits_for_half_a_line(tmp_path):
    path = tmp_path / "progress.jsonl"
    ledger = ProgressLedger(path)
    assert ledger.spent == 0
    ProgressLedger(path).reserve(2.0)
    append_progress(path, {"run": "a"})
    with path.open("ab", buffering=0) as file:
        file.write(b'\n{"spent": 0.')
        assert ledger.spent == 2
        file.write(b"5}")
    assert (ledger.spent, ledger.spending()) == (2.5, (None, 0))


def test_a_reservation_is_no_cost_and_an_unknown_cost_leaves_a_lower_bound(tmp_path):
    ledger = ProgressLedger(tmp_path / "progress.jsonl")
    ledger.reserve(5.0)
    ledger.settle(5.0, 0.25)
    assert ledger.spending().text == "$0.25"
    ledger.reserve(5.0)
    assert ledger.spending(is_running=True).text == "$0.25"
    assert ledger.spending().text == "at least $0.25"  # the process died with the call in flight
    ledger.settle(5.0, None)
    assert (ledger.spending(is_running=True).text, ledger.spent) == ("at least $0.25", 5.25)
