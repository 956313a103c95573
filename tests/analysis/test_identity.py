"""A run's user and session, and how they keep people's calls apart."""

import json

import pytest
from msgspec.structs import replace

from playhead.render.run_text import format_run_summary
from playhead.schemas.marks import REDACTED
from support.stories import Story


def label_last_call(story, **labels):
    sent = story.exchanges.pop()
    story.exchanges.append(replace(sent, labels=replace(sent.labels, **labels)))


def run_with(**fields):
    story = Story()
    talk = story.talk()
    talk.body |= fields
    talk.says()
    return story.run()


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"user": "al", "metadata": {"user_id": "bo", "session_id": "s"}}, ("al", "s")),
        ({"safety_identifier": "al"}, ("al", None)),
        ({"metadata": {"user_id": 17}}, ("17", None)),
        ({"metadata": {"user_id": "user_d1_account__session_s-1"}}, ("d1", "s-1")),
        ({"metadata": {"user_id": "user_d1_account_a-1_session_s-1"}}, ("a-1", "s-1")),
        ({"metadata": {"user_id": json.dumps({"device_id": "d", "account_uuid": "", "session_id": "s"})}}, ("d", "s")),
        ({"user": " ", "metadata": {"session_id": ["s"]}}, (None, None)),
        ({"user": REDACTED, "metadata": "text"}, (None, None)),
    ],
)
def test_the_requests_own_fields_name_them(fields, expected):
    run = run_with(**fields)
    assert (run.user, run.session) == expected


def test_long_names_are_cut_but_stay_distinct():
    users = {run_with(user="x" * 5000 + ending).user for ending in "ab"}
    assert [len(user) for user in users] == [200, 200]


def test_a_redacted_label_still_names_a_user():
    story = Story()
    story.talk().says()
    label_last_call(story, user=f"{REDACTED}-1a2b")
    assert story.run().user == f"{REDACTED}-1a2b"


def test_a_label_on_any_call_wins_over_the_fields():
    story = Story()
    talk = story.talk()
    talk.body |= {"user": "hash", "metadata": {"session_id": "s"}}
    for labels in ({}, {"user": "al"}, {}):
        talk.says()
        talk.hears("More")
        label_last_call(story, **labels)
    run = story.run()
    assert (run.user, run.session) == ("al", "s")
    assert "  user   al, in session s" in format_run_summary(run)


@pytest.mark.parametrize("label", ["user", "session"])
def test_people_who_say_the_same_things_keep_their_own_runs(label):
    story = Story(label=None)
    talks = {name: story.talk("Hi") for name in ("al", "bo", "cy")}
    for name in ("al", "bo"):
        talks[name].says("Hello!")
        label_last_call(story, **{label: name})
    talks["cy"].messages.append({"role": "assistant", "content": "Hello!"})
    for name in ("cy", "bo", "al"):
        talks[name].hears("Where is my order?")
        talks[name].says("Shipped.")
        label_last_call(story, **{label: name})
    assert [[getattr(step, label) for step in run.steps] for run in story.runs()] == [["al"] * 2, ["bo"] * 2, ["cy"]]
