"""What a coding agent's requests may change and still match, and the names in its recorded tool calls."""

import json
import shlex

import pytest
from msgspec.structs import replace

from playhead.replay.diff import DiffInput, RunDiffer
from playhead.replay.matching.calls import RecordedCall
from playhead.replay.matching.matcher import Matcher
from playhead.replay.matching.renaming import rename_in_calls
from playhead.replay.recordings import read_ended_run
from playhead.schemas.exchange import Request
from playhead.schemas.settings import Config, Rules
from playhead.wire.streams import iter_json_events
from support.builders import exchange, recording_of
from support.http import as_bytes
from support.provider import sse
from support.replies import MESSAGES, RESPONSES, message, response

EDIT = {"type": "tool_use", "id": "t1", "name": "Edit", "input": {"file_path": "/srv/calc/a.py"}}


def claude(folder="/srv/calc", date="2027-01-01", rules="Be brief.", task="Fix it", result="ok", client="claude-cli/2"):
    environment = (
        "# Environment\nYou have been invoked in the following environment: \n"
        f" - Primary working directory: {folder}\n\nToday's date is {date}."
    )
    texts = [f"<system-reminder>\nContents of {folder}/CLAUDE.md:\n\n{rules}\n</system-reminder>", task]
    messages = [
        {"role": "user", "content": [{"type": "text", "text": text} for text in texts]},
        {"role": "system", "content": environment},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "t0", "content": result}]},
    ]
    return Request("POST", MESSAGES, (("user-agent", client),), as_bytes({"model": "m", "messages": messages}))


def codex(*outputs):
    items = [{"type": "function_call_output", "call_id": "c", "output": output} for output in outputs]
    return Request("POST", RESPONSES, (("user-agent", "codex_exec/1"),), as_bytes({"model": "m", "input": items}))


def match(recorded, received):
    reply = message(EDIT) if recorded.path == MESSAGES else response("Done.")
    return Matcher(recording_of(replace(exchange({}, reply), request=recorded)), []).match("openai", received)


def matches(recorded, received):
    return isinstance(match(recorded, received), RecordedCall)


def test_only_a_recognized_client_may_change_its_date():
    assert matches(claude(), claude(date="2027-02-02"))
    assert not matches(claude(client="mine/1"), claude(client="mine/1", date="2027-02-02"))


@pytest.mark.parametrize("place", ["rules", "task", "result"])
@pytest.mark.parametrize("text", ["\nToday's date is 2027-01-0%d.", "\n# gitStatus\nM a%d\n# x", "duration_ms: %d"])
def test_the_clients_words_count_where_the_user_or_a_tool_wrote_them(place, text):
    assert not matches(claude(**{place: text % 1}), claude(**{place: text % 2}))


def test_the_folder_is_ignored_everywhere_but_not_what_is_in_it_or_beside_it():
    recorded = claude(result="/srv/calc/a.py")
    assert match(recorded, claude("/new", result="/new/a.py")).new_names == {"/srv/calc": "/new"}
    assert not matches(recorded, claude("/new", result="/new/b.py"))
    assert not matches(claude(result="/srv/calc2"), claude("/new", result="/new2"))


def test_the_new_folder_may_be_one_that_the_tape_mentions():
    assert matches(claude(rules="Never write to /tmp."), claude("/tmp", rules="Never write to /tmp."))


def test_a_folder_that_a_shell_would_split_is_not_put_into_a_recorded_call():
    miss = match(claude(), claude("/my files"))
    assert (miss.path, miss.recorded) == ("folder", "/srv/calc")
    assert matches(claude("/my files"), claude("/my files"))


def test_codexs_header_may_change_but_not_the_exit_code_or_the_output():
    def result(number, state="exited with code 0", output="ok"):
        return f"Chunk ID: a{number}\nWall time: 0.{number} seconds\nProcess {state}\nOutput:\n{output}"

    assert matches(codex(result(1)), codex(result(2)))
    assert not matches(codex(result(1)), codex(result(2, "exited with code 1")))
    assert not matches(codex(result(1, output=result(1))), codex(result(1, output=result(2))))
    running = [codex(result(1, f"running with session ID {number}")) for number in (4711, 90210)]
    assert match(*running).new_names == {"4711": "90210"}


def differences(*requests):
    """Return the kinds of the differences between two runs of one call each."""
    recordings = [recording_of(replace(exchange({}, message(EDIT)), request=request)) for request in requests]
    a, b = (DiffInput(read_ended_run(recording, Config()), recording) for recording in recordings)
    return [found.what for found in RunDiffer(a, b, [], Rules()).diff.partings]


def test_a_diff_ignores_the_same_values_and_no_others():
    assert differences(claude(), claude("/new", date="2027-02-02")) == []
    assert differences(claude(), claude("/new", rules="Be kind.")) == ["input"]
    assert differences(claude(client="mine/1"), claude(client="mine/1", date="2027-02-02")) == ["prompt"]


def test_a_name_is_replaced_in_a_calls_arguments_and_not_in_signed_thinking():
    thinking = {"type": "thinking", "thinking": "Edit /srv/calc/a.py", "signature": "s"}
    renamed = json.loads(rename_in_calls(as_bytes(message(thinking, EDIT)), {"/srv/calc": "/new"}))
    assert renamed["content"] == [thinking, EDIT | {"input": {"file_path": "/new/a.py"}}]


@pytest.mark.parametrize("written", ["'/my café/a.py'", r"/my\ café/a.py"])
@pytest.mark.parametrize("ensure_ascii", [True, False])
def test_a_call_gets_the_new_folder_however_it_escapes_the_old_one(written, ensure_ascii):
    call = {"type": "function_call", "arguments": json.dumps({"cmd": f"rm {written}"}, ensure_ascii=ensure_ascii)}
    renamed = json.loads(rename_in_calls(as_bytes({"output": [call]}), {"/my café": "/new"}))
    assert shlex.split(json.loads(renamed["output"][0]["arguments"])["cmd"]) == ["rm", "/new/a.py"]


def test_a_name_is_replaced_across_the_fragments_of_a_stream():
    fragments = ['{"command": "ls /srv/ca', "lc /srv/calculus\\n/srv", '/calc/a"}']
    events = [{"type": "content_block_delta", "index": 1, "delta": {"partial_json": text}} for text in fragments]
    body = b"".join(sse(*events, named=True))
    renamed = iter_json_events(rename_in_calls(body, {"/srv/calc": "/new"}))
    arguments = json.loads("".join(event.document["delta"]["partial_json"] for event in renamed))
    assert arguments == {"command": "ls /new /srv/calculus\n/new/a"}
    assert rename_in_calls(body, {"/other": "/new"}) == body
