"""A shell's command fails by its exit code, and only the same command's success makes up for that."""

import json

import pytest

from playhead.analysis.outline import Rounds
from playhead.analysis.reading.tool_errors import CalledTool, read_outcome
from playhead.analysis.step_formatting import step_label
from playhead.analysis.why.errors import find_deciding_error
from playhead.schemas.messages import ToolResultPart
from support.stories import Story, tool

TOOLS = [tool(name, {"type": "object"}) for name in ("exec_command", "write_stdin", "exec", "shell", "Bash", "Read")]
QUOTE = "Exit code 1\nProcess exited with code 1\n[Command finished with exit code 1]"


def ended(code, output="", seconds=0.2):
    return f"Chunk ID: 4f1a\nWall time: {seconds} seconds\nProcess exited with code {code}\nOutput:\n{output}"


def running(job):
    return f"Chunk ID: 4f1a\nWall time: 10.0 seconds\nProcess running with session ID {job}\nOutput:\n"


def start():
    story = Story()
    return story, story.talk("Fix the test", tools=TOOLS)


def after(*commands):
    """Return the story of an agent that runs each (command, result) in turn."""
    story, talk = start()
    for number, (command, result) in enumerate(commands):
        talk.uses("exec_command", result, cmd=command, description=f"try {number}", timeout=number)
    talk.says()
    return story


def error_of(text, name="shell", is_error=False, **tool_facts):
    return read_outcome(ToolResultPart(None, text, is_error=is_error), CalledTool(name, **tool_facts)).error


@pytest.mark.parametrize(
    "frame",
    [
        ended("CODE", "TEXT"),
        "Exit code: CODE\nWall time: 1 seconds\nTotal output lines: 1\nOutput:\nTEXT",
        '{"output": "TEXT", "metadata": {"exit_code": CODE, "duration_seconds": 0.1}}',
        'Script completed\nWall time 0.0 seconds\nOutput:\n{"exit_code":CODE,"output":"TEXT"}',
        '{"stdout": "TEXT", "stderr": "", "outcome": {"type": "exit", "exit_code": CODE}}',
        '{"stdout": "", "stderr": "TEXT", "returncode": CODE}',
        '{"output": "TEXT\\nExit Code: CODE\\nProcess Group PGID: 71"}',
        "TEXT\n[Current working directory: /srv]\n[Command finished with exit code CODE]",
        "Command executed in terminal within working directory '/srv'. Exit code: CODE\nOutput:\nTEXT",
        "<returncode>CODE</returncode>\nTEXT",
        "<task_id>b1</task_id>\n\n<status>completed</status>\n\n<exit_code>CODE</exit_code>\n\nTEXT",
        "Exit code CODE\nTEXT\n\n<system-reminder>\nBe brief.\n</system-reminder>",
        "Process exited with code CODE\nTEXT",
        "TEXT\n\nExit code: CODE",
    ],
)
def test_the_exit_code_decides_in_each_clients_frame(frame):
    assert error_of(frame.replace("CODE", "2").replace("TEXT", "1 failed")) == "exit code 2: 1 failed"
    assert error_of(frame.replace("CODE", "0").replace("TEXT", "Error: only a line of a log")) is None


@pytest.mark.parametrize(
    ("text", "name"),
    [
        (ended(0, ended(1)), "exec_command"),
        (ended(0, QUOTE), "exec_command"),
        (running(7) + QUOTE, "exec_command"),
        ("ci.log:\nProcess exited with code 1", "shell"),
        ('{"exit_code": 1, "job": "nightly"}', "shell"),
        (ended(1), "Read"),
    ],
)
def test_output_that_quotes_an_exit_code_is_no_failure(text, name):
    assert error_of(text, name) is None


def test_claude_codes_shell_fails_only_with_the_error_flag():
    for output in (QUOTE, ended(1), "Error: a line of a log"):
        assert error_of(output, "Bash", flags_failures=True) is None
    assert error_of("Exit code 1\n1 failed", "Bash", is_error=True, flags_failures=True) == "exit code 1: 1 failed"
    assert error_of("Permission was denied", "Bash", is_error=True, flags_failures=True) == "Permission was denied"


def test_a_bare_exit_code_is_a_guess():
    results = (ended(1), "Exit code: 1\n1 failed")
    assert [after(("pytest", result)).run().cause.guess for result in results] == [False, True]


@pytest.mark.parametrize(
    ("command", "result", "status"),
    [
        ("grep -rn 'a | b' .", ended(1), "clean"),
        ("cd src && LC_ALL=C /usr/bin/rg TODO 2>&1", ended(1), "clean"),
        ("git log | grep fix", ended(1), "clean"),
        ("diff a b", ended(1, "< a"), "clean"),
        ("grep -r '(' .", ended(2, "grep: Unmatched ("), "degraded"),
        ("cd gone && grep x y", ended(1, "cd: gone: No such file or directory"), "degraded"),
        ("make && grep ok log", ended(1), "degraded"),
        ("grep -q x y && pytest", ended(1), "degraded"),
        ("pytest -k 'grep", ended(1), "degraded"),
    ],
)
def test_a_search_that_finds_nothing_has_not_failed(command, result, status):
    assert after((command, result)).run().status == status


def test_only_the_same_command_recovers_whatever_the_other_arguments():
    failed, edit = ("pytest -q", ended(1, "1 failed")), ("sed -i s/-/+/ calc.py", ended(0))
    assert after(failed, edit, ("pytest -q other.py", ended(0))).found() == [("tool_error", False)]
    run = after(failed, edit, ("pytest -q", ended(0))).run()
    tools = [step.id for step in run.steps if step.tool]
    assert (run.status, run.findings[0].recovered_by) == ("recovered", tools[2])


def test_a_command_is_the_same_as_a_list_and_through_another_shell_tool():
    story, talk = start()
    talk.uses("shell", ended(1), command=["bash", "-lc", "pytest -q"])
    talk.uses("exec_command", ended(0), cmd="pytest -q")
    talk.says()
    assert story.found() == [("tool_error", True)]


@pytest.mark.parametrize(
    ("last_poll", "found"),
    [
        (running(7), [("tool_error", False)]),
        (ended(0), [("tool_error", True)]),
        (ended(1, "2 failed"), [("tool_error", False), ("tool_error", False)]),
    ],
)
def test_a_running_command_ends_in_the_call_that_asks_about_it(last_poll, found):
    story, talk = start()
    talk.uses("exec_command", ended(1, "1 failed"), cmd="pytest")
    talk.uses("exec_command", running(7), cmd="pytest")
    for result in (running(7), running(7), running(7), last_poll):
        talk.uses("write_stdin", result, session_id=7, chars="")
    talk.says()
    assert story.found() == found
    assert all(finding.message.startswith("exec_command(pytest) failed") for finding in story.run().findings)


@pytest.mark.parametrize(
    ("status", "frame", "found"),
    [
        ("completed", "<system-reminder>\n%s\n</system-reminder>", [("tool_error", True)]),
        ("failed", "%s", [("tool_error", False), ("tool_error", False)]),
        ("completed", "What does this mean? %s", [("tool_error", False)]),
    ],
)
def test_a_command_in_the_background_ends_in_claude_codes_notice(status, frame, found):
    story = Story()
    talk = story.talk(system="You are Claude Code.", tools=TOOLS)
    talk.uses("Bash", "Exit code 1", command="pytest")
    talk.uses("Bash", "Command running in background with ID: b1. Wait.", command="pytest", run_in_background=True)
    fields = f"<task-id>b1</task-id>\n<status>{status}</status>\n<summary>Background command {status}</summary>"
    talk.hears(frame % f"<task-notification>\n{fields}\n</task-notification>")
    talk.says()
    assert story.found() == found


def test_a_tool_that_is_no_shell_recovers_with_any_arguments():
    story = Story()
    talk = story.talk(tools=[tool("sql_execute", {"type": "object"})])
    talk.uses("sql_execute", "Error: no such table", command="SELECT * FROM user")
    talk.uses("sql_execute", "[]", command="SELECT * FROM users")
    talk.says()
    assert story.found() == [("tool_error", True)]


def run_script(talk, printed=None, **codes):
    """Call Codex's `exec` tool with a script that runs these commands, which exit with these codes."""
    talk.asks(("exec", "".join(f'text(await tools.exec_command({{cmd: "{command}"}}));' for command in codes)))
    printed = printed or "".join(json.dumps({"exit_code": code, "output": ""}) for code in codes.values())
    talk.gets(f"Script completed\nWall time 0.1 seconds\nOutput:\n{printed}")


def test_each_command_of_a_script_fails_and_recovers_by_itself():
    story = Story()
    talk = story.talk(tools=[{"type": "custom", "custom": {"name": "exec"}}])
    run_script(talk, rg=1, mypy=1, pytest=1, ls=0)
    run_script(talk, pytest=0)
    run_script(talk, printed="a script that prints no exit code shows no success", mypy=0)
    talk.says()
    assert [(finding.message, finding.recovered) for finding in story.run().findings] == [
        ("exec(mypy) failed: exit code 1", False),
        ("exec(pytest) failed: exit code 1", True),
    ]
    assert step_label(story.run().steps[1]) == "exec: rg; mypy; pytest; ls"


def test_only_another_patch_recovers_the_failed_patch_of_a_script():
    def patch(talk, text, state):
        talk.asks(("exec", f"text(await tools.apply_patch({json.dumps(text)}))"))
        talk.gets(f"Script {state}\nWall time 0.1 seconds\nOutput:\n")

    statuses = []
    for patches_again in (False, True):
        story = Story()
        talk = story.talk(tools=[{"type": "custom", "custom": {"name": "exec"}}])
        patch(talk, "*** Update File: calk.py", "failed")
        run_script(talk, ls=0)
        if patches_again:
            patch(talk, "*** Update File: calc.py", "completed")
        talk.says()
        statuses.append(story.run().status)
    assert statuses == ["degraded", "recovered"]


def test_a_loop_is_seen_through_changing_timings():
    tries = [("pytest", ended(1, f"1 failed in 0.{n}s", seconds=n)) for n in range(3)]
    assert after(*tries, ("ls", ended(0))).found()[-1] == ("repeated_error", False)
    assert after(*tries, ("pytest", ended(0))).run().status == "recovered"
    assert after(*[("ls", ended(0, "calc.py", seconds=n)) for n in range(3)]).found() == [("loop", False)]


def test_different_commands_or_fewer_failures_are_no_repeated_error():
    different = after(*[(command, ended(1)) for command in ("make", "mypy", "pytest")])
    fewer = after(*[("pytest", ended(1, f"FAILED test_add\n{n} failed")) for n in (3, 2, 1)])
    assert different.found() == fewer.found() == [("tool_error", False)] * 3


def test_failures_are_grouped_by_program_and_error():
    def signature(command, output):
        return after((command, ended(1, output))).run().cause.signature

    assert signature("pytest -q", "1 failed in 0.1s") == signature("cd app && pytest -x", "3 failed in 2.5s")
    assert signature("pytest", "") != signature("mypy", "")


def test_the_error_path_follows_the_failed_command_alone():
    failed = ("pytest", ended(1, "FAILED test_timeout - assert 1 == 2\n1 failed"))
    run = after(failed, ("ls", ended(0)), failed).run()
    assert run.cause.message == "exec_command(pytest) failed: exit code 1: FAILED test_timeout - assert 1 == 2"
    assert run.cause.class_ == "strategy"
    retries = [link.text for link in run.error_path if link.role in ("retry", "fallback")]
    assert retries == ["exec_command(pytest) failed in the same way"]


def test_only_the_same_command_is_a_new_round():
    run = after(("pytest", ended(1)), ("ls", ended(0)), ("pytest", ended(0))).run()
    first, other, again = (step for step in run.steps if step.tool)
    assert Rounds(run).get(other) is None
    assert Rounds(run).get(again).after == first.id


def test_why_blames_a_test_that_never_passed_and_not_a_lookup():
    commands = [("cat gone.py", ended(1)), ("pytest", ended(1)), ("sed -i s/-/+/ calc.py", ended(0))]
    assert find_deciding_error(after(*commands).run()).message == "exec_command(pytest) failed: exit code 1"
    assert find_deciding_error(after(*commands, ("python -m pytest", ended(0))).run()) is None


def test_why_follows_a_test_that_outlives_its_call():
    assert find_deciding_error(after(("pytest", ended(1)), ("pytest", running(7)), ("ls", ended(0))).run())
    story, talk = start()
    talk.uses("exec_command", running(7), cmd="pytest")
    talk.uses("write_stdin", ended(1), session_id=7)
    talk.uses("exec_command", ended(0), cmd="ls")
    talk.says()
    assert find_deciding_error(story.run()).message == "exec_command(pytest) failed: exit code 1"


def test_a_recorded_shell_tool_is_read_in_the_same_way():
    story = Story()
    for command, code in (("pytest", 1), ("grep x y", 1), ("ls", 0)):
        story.mcp("run_command", {"command": command}, json.dumps({"stdout": "", "exit_code": code}))
    assert story.found() == [("tool_error", False)]
