"""Replacing a system prompt changes only what the user edited."""

import pytest

from playhead.wire.translation.system_prompt import with_system
from support.replies import user

CACHED = {"cache_control": {"type": "ephemeral"}}


def cached_blocks(*texts):
    return [{"type": "text", "text": text} | CACHED for text in texts]


ATTRIBUTION = "x-anthropic-billing-header: cch=1;"
OLD = ("You book tirps for our clients.\n", "Always be kind and brief.", "Never guess a price.")


@pytest.mark.parametrize("separator", ["", "\n\n"])
@pytest.mark.parametrize(
    "edits",
    [
        {"tirps": "trips"},
        {"kind": "firm"},
        {"brief.": "brief. Be quick.", "clients.": "clients.-US"},
        {"brief.": "brief.!"},
        {"a price": "any date"},
        {"tirps": "trips", "brief.": "short.", "Never": "Do not"},
    ],
)
def test_editing_some_words_leaves_the_blocks_as_they_were(separator, edits):
    new = OLD
    for old_word, new_word in edits.items():
        new = [text.replace(old_word, new_word) for text in new]
    body = {"system": cached_blocks(ATTRIBUTION, *OLD), "messages": [user("Hi")]}
    assert with_system("anthropic", body, separator.join(new)) == body | {"system": cached_blocks(ATTRIBUTION, *new)}


def test_a_rewritten_prompt_becomes_one_block_that_is_still_cached():
    body = {"system": [{"type": "text", "text": OLD[1]}, *cached_blocks(OLD[2])]}
    assert with_system("anthropic", body, "Answer in French") == {"system": cached_blocks("Answer in French")}


@pytest.mark.parametrize(
    "new", ["You book trips for our clients.", "You book trips for our clients.\n\nThe user is in Rome."]
)
@pytest.mark.parametrize(("api", "field"), [("openai-chat", "messages"), ("openai-responses", "input")])
def test_a_later_system_message_is_sent_once_and_in_its_place(api, field, new):
    def body(first):
        return {
            field: [
                {"role": "developer", "content": first},
                user("Hi"),
                {"role": "system", "content": "The user is in Rome."},
            ]
        }

    assert with_system(api, body("You book tirps for our clients."), new) == body("You book trips for our clients.")


@pytest.mark.parametrize("first", ["Answer in English only.", "Answer in English\n\nBe kind.", "Be a pirate."])
def test_what_is_added_to_the_first_system_message_stays_in_it(first):
    def body(text):
        later = {"role": "system", "content": "The user is on the gold plan."}
        return {"messages": [{"role": "system", "content": text}, user("Hi"), later]}

    new = f"{first}\n\nThe user is on the gold plan."
    assert with_system("openai-chat", body("Answer in English"), new) == body(first)
