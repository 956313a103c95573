"""A transcript shows at each step only what is new."""

from playhead.analysis.runs import read_run
from playhead.analysis.transcript import build_transcript
from playhead.schemas.settings import Config
from support.builders import START, exchange, recording_of
from support.provider import call, completion
from support.site import failed_booking
from support.stories import Story, tool


def transcript_of(story):
    return build_transcript(story.run(), story.recording())


def test_each_step_shows_only_what_is_new():
    transcript = transcript_of(failed_booking("trip"))
    assert [[line.kind for line in turn.sent + turn.received] for turn in transcript.turns] == [
        ["system", "user"],
        ["call", "result"],
        [],
        ["call", "error"],
        ["assistant"],
    ]
    assert transcript.headline.startswith('The run finished, but went wrong at step 4: book_hotel(city="Rome")')


def test_a_result_is_shown_once_and_a_retry_shows_only_its_response():
    reply = completion(calls=[call(id="1")])
    opening = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Weather?"}]
    history = [*opening, reply["choices"][0]["message"], {"role": "tool", "tool_call_id": "1", "content": "24C"}]
    recording = recording_of(
        exchange({"messages": opening}, reply),
        exchange({"messages": history}, {}, status=500),
        exchange({"messages": history}, completion("Warm.")),
    )
    turns = build_transcript(read_run(recording, Config(), START), recording).turns
    assert [[(line.kind, line.name, line.text) for line in turn.sent + turn.received] for turn in turns] == [
        [("system", None, "Be brief."), ("user", None, "Weather?")],
        [("call", None, '{"city":"Rome"}'), ("result", None, "24C")],
        [],
        [("assistant", None, "Warm.")],
    ]


def test_an_agent_transfer_shows_how_the_prompt_and_the_tools_changed():
    story = Story()
    talk = story.talk(system="You greet.", tools=["transfer"])
    talk.uses("transfer")
    talk.system = "You plan."
    talk.tools = [tool("plan")]
    talk.says()
    lines = transcript_of(story).turns[-1].handoff.splitlines()
    assert {"- You greet.", "+ You plan."} <= set(lines)
    assert [name for name in ("transfer", "plan") if any(f"tool {name}" in line for line in lines)] == [
        "transfer",
        "plan",
    ]
