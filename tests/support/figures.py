"""Traffic on which a figure and its list easily disagree, and a check that follows every figure of a page."""

import functools
import html
import re
from datetime import timedelta

import pytest
from msgspec.structs import replace

from playhead.schemas.events import Exited, Started
from playhead.schemas.routing import Attempt, AttemptError, Candidate, Decision
from playhead.schemas.runs import EXPERIMENT_TAG, JUDGE_TAG, TRIAL_TAG
from support.builders import START
from support.provider import completion
from support.stories import BOOKING, Story, tool

PERIOD_START = START + timedelta(minutes=60, seconds=7)  # not at the start of a chart's slot


def _story(label, minute):
    story = Story(label)
    story.tick(minute * 60)
    return story


def _label(story, calls=slice(None), **labels):
    story.exchanges[calls] = [replace(sent, labels=replace(sent.labels, **labels)) for sent in story.exchanges[calls]]
    return story


def _chat(label, minute, model="gpt-4o-mini", calls=2, tokens=100, **labels):
    story = _story(label, minute)
    talk = story.talk(f"Plan the trip {label}")
    talk.body = {"model": model}
    for turn in range(calls):
        usage = {"prompt_tokens": tokens, "completion_tokens": 10}
        talk.send(completion("Yes") | {"model": model}, usage, seconds=0.1 + turn / 10)
        talk.hears("Go on")
    return _label(story, **labels)


def _early_run():
    """It begins before the period, and changes a tag within it."""
    story = _story("early", 60)
    talk = story.talk(tools=["book"])
    talk.uses("book", "Error: full", city="Rome")
    story.tick(10)
    talk.uses("book", "booked", city="Rome")
    story.tick(240)
    talk.says()
    story.check("has a room", True)
    story.score(True, name="polite", source="evaluator")
    story.score(True)
    _label(story, slice(2), user="ann", session="s1", module="planner", tags={"phase": "plan"})
    return _label(story, slice(2, None), user="ann", session="s1", tags={"phase": "act"})


def _stuck_run():
    story = _story("stuck", 62)
    talk = story.talk(tools=[tool("book", BOOKING), "look"])
    for city in ("Rome", "Bern", "Oslo"):
        talk.uses("book", f"Error: {city} is full", city=city)
    talk.uses("look", "sunny", city=5)
    talk.fails(500)
    talk.is_left()
    talk.asks(("look", {"city": "Rome"}))
    story.check("has a room", False, "no room")
    story.check("has a room", False, "still none")
    story.score(True, name="polite", source="evaluator", unsure=True)
    story.score(False)
    return _label(story, user="bob", session="s2", tags={"team": "a&b"})


def _wired_run():
    """Its tools' own traffic is recorded, and one result belongs to no known call."""
    story = _story("wired", 63)
    talk = story.talk(tools=["fetch"])
    talk.asks(("fetch", {"city": "Rome"}))
    story.mcp("fetch", {"city": "Rome"}, "busy", is_error=True)
    story.mcp("fetch", {"city": "Rome"}, "a page")
    talk.gets("a page")
    story.hooked("audit", {}, error="no log")
    talk.messages.append({"role": "tool", "tool_call_id": "lost", "content": "late"})
    talk.says()
    return story


def _routed_run():
    story = _chat("routed", 64, calls=4, user="bob", session="s3")
    refused = Attempt(target="small", upstream="openai", model="a", status=503, error=AttemptError("server", "down"))
    small, large = (
        Attempt(target=name, upstream="openai", model="gpt-4o-mini", status=200, latency_ms=40)
        for name in ("small", "large")
    )
    tries = [(small,), (refused, small), (refused, large), (large,)]
    for index, attempts in enumerate(tries):
        reason = f"needs {index + 1},000 tokens"
        tiny = Candidate(target="tiny", upstream="openai", model="c", eligible=index == 0, reason=reason)
        decision = Decision(policy="p1", rule="chat", reason="first in order", candidates=(tiny,))
        story.exchanges[index] = replace(story.exchanges[index], decision=decision, attempts=attempts)
    story.score(False, name="polite", source="evaluator")
    story.score(True, name="polite")
    return story


def _replay():
    story = _chat("replay", 65, user="ann", tags={"phase": "plan"})
    story.exchanges[0] = replace(story.exchanges[0], replayed=True)
    story.events.append(Started([], replay_of="early").as_event("replay", story.exchanges[0].started_at))
    story.note(Exited(0, ""))
    return story


def mixed_traffic():
    """Real runs on more models than a chart has series, with a replay, a trial, a judge and a simulator."""
    cheap_models = ("gpt-4.1-mini", "gpt-4.1-nano", "gpt-3.5-turbo", "home-made")
    return [
        _chat("old", 0, user="ann", session="s0"),
        _early_run(),
        _stuck_run(),
        _wired_run(),
        _routed_run(),
        *(_chat(model, 66, model) for model in cheap_models),
        _chat("costly", 72, "gpt-4-turbo", calls=1, tokens=90_000),
        _replay(),
        _chat("trial", 67, tags={TRIAL_TAG: "", EXPERIMENT_TAG: "e1", "phase": "plan"}),
        _chat("judge", 68, "gpt-4o", calls=1, tags={JUDGE_TAG: "polite"}),
        _chat("simulator", 69, calls=1, tags={JUDGE_TAG: "simulator"}),
    ]


def _text(markup):
    return " ".join(html.unescape(re.sub(r"<[^>]+>", " ", markup)).split())


def find_figures(page):
    """Yield the URL, the attributes and the text of each link to a list that has a number in it."""
    for attributes, inner in re.findall(r"<a ([^>]*)>(.*?)</a>", page.partition("<main")[2], re.DOTALL):
        found = {name: html.unescape(value) for name, value in re.findall(r'([\w-]+)="([^"]*)"', attributes)}
        text = found.get("aria-label") or _text(inner)
        is_list = found["href"].partition("?")[0] in ("/", "/calls", "/sessions")
        is_name = found.get("class") == "title" or ("title" in found and "class" not in found)
        if is_list and not is_name and re.search(r"\d", text):
            yield found["href"], found, text


def check_figures(url, get_text):
    """Follow every figure of a page, and compare it with the list's own total. Return how many there were."""
    get_text = functools.cache(get_text)
    page = get_text(url)
    assert "<main" in page
    unlinked = re.findall(r'<td class="(?:number|rate)"[^>]*>\s*[^<\s][^<]*</td>', page)
    assert [cell for cell in unlinked if " to " not in cell] == []  # an interval counts nothing

    figures = list(find_figures(page))
    for href, attributes, text in figures:
        listed = get_text(href)
        if href.startswith("/sessions"):
            assert listed.count("<tr data-row") == int(text), href
            continue
        total = {name: _text(shown) for name, shown in re.findall(r'data-total="(\w+)">(.*?)</', listed)}
        count = int(total.get("count", "0").split()[0])
        assert listed.count(" data-row>") == min(count, 50), href
        if "aria-label" in attributes:
            _check_chart(href, text, total, count, get_text)
        else:
            _check_figure(href, attributes.get("title") or text, total, count)
    return len(figures)


def _check_figure(href, text, total, count):
    if "$" in text and "The cause" not in text:
        assert total["cost"] == f"cost {text}", href
    elif "sort=latency" in href:
        assert f" {text}" in total["latency"], href
    elif "sort=tokens" in href:
        assert re.search(rf"[ (]{re.escape(text)} ", total["tokens"]), href
    else:
        assert count == int(re.search(r"\d+", text)[0]), href


def _check_chart(href, text, total, count, get_text):
    """Check a column, whose text has a reading for each series, or a segment, which has one."""
    readings = [reading.partition(" ")[2] for reading in text.split(" · ")]
    if "sort=cost" in href:
        shown = float(total["cost"].partition("$")[2])
        assert sum(float(reading.lstrip("$")) for reading in readings) == pytest.approx(shown, rel=0.06), href
    elif "sort=tokens" in href:
        shown = _parse_compact(re.search(r"[\d.]+k?", total["tokens"])[0])
        assert sum(map(_parse_compact, readings)) == pytest.approx(shown, rel=0.01), href
    elif "sort=latency" in href:
        if len(readings) == 1 or text.startswith("median"):
            assert all(f" {reading}" in total["latency"] for reading in readings), href
    elif "outcome=error" in href:
        if len(readings) == 1:
            whole = re.search(r'data-total="count">(\d+)', get_text(href.replace("&outcome=error", "")))[1]
            assert 100 * count / int(whole) == pytest.approx(float(readings[0].rstrip("%")), abs=0.5), href
    else:
        assert sum(map(int, readings)) == count, href


def _parse_compact(text):
    if text.endswith("k"):
        return float(text[:-1]) * 1000
    return float(text)
