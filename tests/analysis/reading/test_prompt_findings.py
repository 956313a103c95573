"""Findings about what the model was sent: lost history, broken caches and heavy prompts."""

import pytest

from playhead.analysis.reading import requests
from playhead.schemas.settings import Config, FindingSettings, Price
from support.stories import Story, tool


def chat_usage(sent, cached=None):
    details = {} if cached is None else {"prompt_tokens_details": {"cached_tokens": cached}}
    return {"prompt_tokens": sent, "completion_tokens": 10, **details}


def search_three_cities():
    story = Story(None)
    talk = story.talk("Book a room with no stairs", "You book.")
    for city in ("Rome", "Oslo", "Nice"):
        talk.uses("search", f"all about {city}", city=city)
    return story, talk


def talk_with_warm_cache():
    story = Story(prices={"*": Price(input=10, output=10, cached=1)}, findings=FindingSettings(system_tokens=10**6))
    talk = story.talk(system="You book. It is 10:00. Be kind.", tools=["search", "book"])
    talk.uses("search", "one", chat_usage(5000, 0), n=1)
    talk.uses("search", "two", chat_usage(5100, 4992), n=2)
    return story, talk


def size_advice(system=None, tools=(), tokens=100, task="Hi", **limits):
    """Send a prompt twice, and return the message of each finding and whether it is a guess."""
    story = Story(findings=FindingSettings(**limits))
    talk = story.talk(task, system, tools)
    for _ in range(2):
        talk.says(usage=chat_usage(tokens) if tokens else {"completion_tokens": 1})
        talk.hears("More")
    run = story.run()
    assert run.status == "clean"
    return [(finding.message, finding.guess) for finding in run.findings]


@pytest.mark.parametrize("remembered", [True, False])
def test_losing_the_users_text_is_an_error_that_lists_what_was_lost(remembered, monkeypatch):
    if not remembered:
        monkeypatch.setattr(requests, "_PROMPT_CACHE_BYTES", 1)
    story, talk = search_three_cities()
    del talk.messages[:3]
    talk.says()
    run = story.run()
    assert run.status == "degraded"
    assert run.cause.kind == "history_dropped"
    assert run.cause.message == "3 earlier messages were dropped, among them (user: Book a room with no stairs)"
    assert run.cause.evidence.splitlines()[1:] == ['- call: search(city="Rome")', "- result: all about Rome"]


@pytest.mark.parametrize(
    ("span", "stand_in", "verb"),
    [
        (slice(1, 3), [], "dropped"),
        (slice(0, 3), [{"role": "user", "content": "Summary: step-free room; Rome is full."}], "rewritten"),
    ],
    ids=["trimmed", "summed up"],
)
def test_trimming_and_summarizing_are_advice(span, stand_in, verb):
    story, talk = search_three_cities()
    talk.messages[span] = stand_in
    talk.says()
    [finding] = story.run().findings
    assert finding.kind == "history_dropped"
    assert finding.class_ == "advice"
    assert story.run().status == "clean"
    assert verb in finding.message


def test_a_moving_reminder_and_an_edited_question_are_not_lost_history():
    story = Story(None)
    talk = story.talk()
    for n in range(3):
        if n:
            talk.hears("Remember the rules.")
        talk.asks(("search", {"n": n}))
        if n:
            del talk.messages[-2]  # the reminder
        talk.gets(f"result {n}")
    talk.says("Rome")
    for question in ("Why?", "Why not Oslo?"):
        talk.hears(question)
        talk.says(f"You ask: {question}")
        del talk.messages[-2:]
    assert story.found() == []


def test_a_reminder_with_a_counter_is_not_lost_history():
    story = Story(None)
    talk = story.talk()
    for n in range(3):
        talk.hears(f"Reminder: step {n} of 10")
        talk.uses("search", n=n)
        del talk.messages[-3]
    assert story.run(minutes=0).findings == ()


def test_a_setting_demotes_a_kind_of_finding_to_advice():
    story, talk = search_three_cities()
    story.config = Config(findings=FindingSettings(advice=("history_dropped",)))
    del talk.messages[0]
    talk.says()
    assert story.found() == [("history_dropped", False)]
    assert story.run().status == "clean"


def test_a_cache_break_names_the_first_change_and_its_cost():
    story, talk = talk_with_warm_cache()
    talk.system = "You book. It is 10:01. Be kind."
    talk.says(usage=chat_usage(5200, 0))
    run = story.run()
    [finding] = run.findings
    assert (
        finding.message == "the system prompt changed, so 5,100 tokens missed the prompt cache, which cost $0.0459 more"
    )
    assert finding.evidence == "- You book. It is 10:00. Be kind.\n+ You book. It is 10:01. Be kind."
    assert finding.cost_usd == pytest.approx(5100 * 9 / 1e6)
    assert run.status == "clean"
    assert run.steps[-1].handoff == ()


@pytest.mark.parametrize(
    ("change", "place"),
    [
        (lambda talk: talk.tools.reverse(), "the list of tools"),
        (lambda talk: talk.tools.__setitem__(1, tool("book", description="Now")), "the tool book"),
        (lambda talk: talk.body.update(model="other"), "the model"),
        (lambda talk: talk.messages[2].update(content="[cleared]"), "message 4 of the history"),
    ],
    ids=["order", "description", "model", "history"],
)
def test_changing_the_tools_the_model_or_the_history_breaks_the_cache(change, place):
    story, talk = talk_with_warm_cache()
    change(talk)
    talk.says(usage=chat_usage(5200, 0))
    assert story.run().findings[-1].message.startswith(f"{place} changed")


@pytest.mark.parametrize(
    ("system", "usage"), [(None, chat_usage(5200, 0)), ("New", chat_usage(5200, 4992))], ids=["expired", "held"]
)
def test_a_cache_that_expired_or_held_is_not_a_break(system, usage):
    story, talk = talk_with_warm_cache()
    talk.system = system or talk.system
    talk.says(usage=usage)
    assert story.found() == []


def test_anthropics_cache_breaks_only_if_it_was_asked_for():
    def findings(written):
        story = Story()
        messages = [{"role": "user", "content": "Hi"}]
        for system in ("One", "Two"):
            usage = {
                "input_tokens": 3000 - written,
                "cache_creation_input_tokens": written,
                "cache_read_input_tokens": 0,
            }
            reply = {"content": [{"type": "text", "text": system}], "stop_reason": "end_turn", "usage": usage}
            story.send({"system": system, "messages": messages}, reply, path="/v1/messages")
            messages = [*messages, {"role": "assistant", "content": system}, {"role": "user", "content": "More"}]
        return story.found()

    assert findings(2900) == [("cache_break", False)]
    assert findings(0) == []


def test_a_prompts_size_is_scaled_from_the_usage():
    assert size_advice("你是助手。" * 200, tokens=910) == [
        ("the system prompt is about 900 tokens, more than 800", False)
    ]
    assert size_advice("word " * 700, tokens=710) == []
    assert size_advice("word " * 700, tokens=5000, task="word " * 4300) == []
    assert size_advice("word " * 700, tokens=710, system_tokens=500) != []
    assert size_advice("Be brief.", tokens=3000) == []
    assert size_advice("word " * 1000, tokens=None) == [
        ("the system prompt is about 1,000 tokens, more than 800", True)
    ]


def test_too_many_tools_or_too_long_descriptions_are_advice():
    names = [f"tool_{n}" for n in range(16)]
    assert size_advice(tools=names) == [("16 tools are offered at once, more than 15", False)]
    assert size_advice(tools=names[:15]) == size_advice(tools=names, tool_count=16) == []
    [(message, _)] = size_advice(tools=[tool("search", description="word " * 2500)], tokens=2600)
    assert message.startswith("the tools' descriptions are about 2,5")
