"""What a coding agent adds to the user's words is not the user's task, and its prompt is not the user's to mend."""

import pytest

from playhead.analysis.boilerplate import split_boilerplate, without_boilerplate
from playhead.analysis.conversation import read_conversation
from playhead.analysis.transcript import build_full_turn, build_transcript
from playhead.render.run_text import format_transcript
from playhead.replay.recordings import find_task
from support.stories import Story

TASK = "Fix the failing test"
REMINDER = "<system-reminder>\nKeep functions short.\n</system-reminder>"
ENVIRONMENT = "<environment_context>\n  <cwd>/srv/calc</cwd>\n</environment_context>"
AGENTS_MD = "# AGENTS.md instructions for /srv/calc\n\n<INSTRUCTIONS>\nUse tabs.\n</INSTRUCTIONS>"
CLAUDE_CODE = {"user-agent": "claude-cli/2.1.358 (external, cli)"}
LONG_PROMPT = "Follow the conventions of the project. " * 300


@pytest.mark.parametrize(
    "text",
    [
        f"{REMINDER}\n{REMINDER}{TASK}",
        f"{TASK}\n\n{REMINDER}\n{REMINDER}\n",
        f"{AGENTS_MD}\n{ENVIRONMENT}\n{TASK}",
        f"<user_instructions>\nUse tabs.\n</user_instructions>\n{ENVIRONMENT}\n{TASK}",
        f"<system-reminder>\nNever print </system-reminder> tags.\n</system-reminder>\n{TASK}",
        f"<command-name>/clear</command-name>\n<local-command-stdout></local-command-stdout>\n{TASK}",
        f"# Context from my IDE setup:\n\n## Active file: calc.py\n\n## My request for Codex:\n{TASK}\n",
    ],
)
def test_boilerplate_is_set_apart_and_nothing_is_lost(text):
    assert without_boilerplate(text) == TASK
    assert "".join(section.text for section in split_boilerplate(text)).replace("\n", "") == text.replace("\n", "")


@pytest.mark.parametrize(
    "text",
    [
        "<task>Fix it</task>\n<context>\ncalc.py\n</context>\n",
        "Why does the log show <system-reminder>Be brief.</system-reminder>",
        f"Explain this:\n```\n{REMINDER}\n```",
        f"I found this:\n{ENVIRONMENT}\nWho wrote it?",
        "<system-reminder> is never closed here",
        "<user_instructions>Answer in French.</user_instructions>\nWhat is a monad?",
        "<skill>juggling</skill>",
        "# AGENTS.md instructions are out of date. Rewrite them.",
    ],
)
def test_a_users_own_tags_stay_their_text(text):
    assert without_boilerplate(text) == text


def session(*texts, **options):
    story = Story()
    talk = story.talk([{"type": "text", "text": text} for text in texts], tools=["Bash"], **options)
    talk.says("Fixed.")
    return story


def test_the_task_is_the_same_everywhere():
    story = session(AGENTS_MD, REMINDER, TASK, REMINDER)
    run = story.run()
    assert run.title == find_task(story.recording()) == TASK
    assert read_conversation(run, story.recording()).user_turns == [TASK]


def test_a_run_with_only_boilerplate_keeps_that_as_its_task():
    story = session(REMINDER)
    assert find_task(story.recording()) == REMINDER
    assert "Keep functions short." in story.run().title


@pytest.mark.parametrize("side_message", ["quota", f"Name this session: {TASK}"])
def test_a_coding_agents_call_for_its_own_ends_is_not_the_task(side_message):
    story = Story()
    story.talk(side_message, headers=CLAUDE_CODE).says("Failing test")
    story.talk(f"{REMINDER}\n{TASK}", tools=["Bash"], headers=CLAUDE_CODE).says("Fixed.")
    run = story.run()
    assert run.title == find_task(story.recording()) == TASK
    assert read_conversation(run, story.recording()).user_turns == [TASK]


def test_a_transcript_starts_with_the_task_and_folds_the_rest():
    story = session(AGENTS_MD, REMINDER, REMINDER, TASK, system="Be careful.", headers=CLAUDE_CODE)
    run, recording = story.run(), story.recording()
    transcript = build_transcript(run, recording)
    assert [(line.kind, line.name, line.folded) for line in transcript.turns[0].sent] == [
        ("user", None, False),
        ("injected", "AGENTS.md, system-reminder", True),
        ("system", "Claude Code's prompt", True),
    ]
    assert "Use tabs." not in "".join(format_transcript(transcript))
    full = "".join(format_transcript(build_transcript(run, recording, is_full=True), is_full=True))
    assert "Use tabs." in full
    assert "Be careful." in full
    as_sent = [line.text for line in build_full_turn(run.steps[0], recording).sent]
    assert as_sent == ["Be careful.", AGENTS_MD, REMINDER, REMINDER, TASK]


def test_a_reminder_after_a_result_is_folded_too():
    story = Story()
    talk = story.talk(TASK, tools=["Read"])
    talk.uses("Read", f"  return a - b\n\n{REMINDER}")
    talk.says()
    received = build_transcript(story.run(), story.recording()).turns[1].received
    assert [(line.kind, line.text) for line in received] == [("result", "  return a - b"), ("injected", REMINDER)]


@pytest.mark.parametrize(
    ("opening", "headers", "found"),
    [
        ("", CLAUDE_CODE, []),
        ("You are Codex, an agent. ", {}, []),
        ("You are our release bot. ", {}, [("heavy_prompt", False)]),
    ],
)
def test_only_the_users_own_prompt_gets_advice(opening, headers, found):
    story = Story()
    talk = story.talk(f"{REMINDER}\n{TASK}", system=opening + LONG_PROMPT, headers=headers)
    talk.says(usage={"prompt_tokens": 3000, "completion_tokens": 5})
    assert story.found() == found


@pytest.mark.parametrize(("headers", "found"), [(CLAUDE_CODE, []), ({}, [("cache_break", False)])])
def test_a_cache_miss_is_not_blamed_on_a_prompt_that_the_user_did_not_write(headers, found):
    def usage(cached):
        return {"prompt_tokens": 3000, "completion_tokens": 5, "prompt_tokens_details": {"cached_tokens": cached}}

    story = Story()
    talk = story.talk(TASK + " now" * 3000, system="It is 12:00.", headers=headers)
    talk.says("Which one?", usage=usage(2048))
    talk.hears("The first.")
    talk.system = "It is 12:01."
    talk.says(usage=usage(0))
    assert story.found() == found
