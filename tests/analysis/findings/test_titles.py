"""A run's title says what the run is about."""

import pytest

from support.stories import Story


def title_of(first, *others):
    story = Story()
    talk = story.talk(first, system="You help.")
    talk.says("Yes?")
    for text in others:
        talk.hears(text)
        talk.says(f"About {text}")
    return story.run().title


@pytest.mark.parametrize(
    "greeting",
    [
        *("Hi", "heyyy there!!", "Good morning 👋", "👋", "Hi, I'm Sam Lee. I have a question.", "¡Hola! ¿Qué tal?"),
        *("Grüß Gott", "Здравствуйте!", "你好，在吗？", "こんにちは", "안녕하세요", "مرحباً", "नमस्ते", "สวัสดีครับ"),
        "<system-reminder>Use the to-do list.</system-reminder>hey",
    ],
)
def test_a_greeting_gives_way_to_the_first_request(greeting):
    assert title_of(greeting, "Hello?", "Where is order 77?", "And order 78?") == "Where is order 77?"


@pytest.mark.parametrize(
    "request_text", ["Hi, where is my order?", "Refund", "77", "退款", "你好，我要退款", "History"]
)
def test_a_short_request_is_no_greeting(request_text):
    assert title_of(request_text, "Where is order 77?") == request_text


def test_a_run_of_small_talk_keeps_its_greeting():
    assert title_of("Hi", "Thanks") == "Hi"


def test_the_title_comes_from_the_same_agent_and_not_from_a_side_call():
    story = Story()
    story.talk("Hi", system="You help.").says("Hello!")
    story.talk("Is this safe? Hi", system="You screen messages.").says("yes")
    assert story.run().title == "Hi"
    story.talk("Where is order 77?", system="You help.").says("Shipped.")
    assert story.run().title == "Where is order 77?"
