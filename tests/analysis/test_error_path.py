"""The chain of events from a run's cause to its end."""

from support.stories import Story


def test_the_path_of_a_call_leads_through_its_retries_and_fallbacks():
    story = Story()
    talk = story.talk()
    talk.fails(429)
    talk.fails(429)
    talk.body["model"] = "small"
    talk.fails(500, "boom")
    assert [(link.role, link.text) for link in story.run().error_path] == [
        ("cause", "429, slow down"),
        ("retry", "429, slow down"),
        ("fallback", "fell back to small on openai: 500, boom"),
        ("end", "the run ended on a failed call"),
    ]


def test_the_path_of_a_tool_leads_through_its_echo_to_the_answer():
    story = Story()
    talk = story.talk()
    talk.uses("book", "Error: full", city="Rome")
    talk.uses("book", "Error: full", city="Oslo")
    talk.uses("waitlist", "listed")
    talk.says("You are booked!")
    run = story.run()
    assert [(link.role, run.numbers[link.step], link.text) for link in run.error_path] == [
        ("cause", 2, 'book(city="Rome") failed (a guess): Error: full'),
        ("echo", 3, "the model was told the error, and it stayed in the history for 2 more turns"),
        ("retry", 4, 'book(city="Oslo") failed in the same way'),
        ("fallback", 6, "the model turned to another tool: waitlist() returned “listed”"),
        ("end", 7, "the run ended with “You are booked!”"),
    ]


def test_a_long_row_of_tries_is_abridged():
    story = Story()
    talk = story.talk()
    for _ in range(30):
        talk.fails(503)
    assert [link.text for link in story.run().error_path[3:5]] == ["26 more tries", "503, slow down"]
