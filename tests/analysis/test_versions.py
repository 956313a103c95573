"""Prompt versions."""

from support.stories import Story


def test_claude_codes_attribution_makes_no_new_version():
    story = Story()
    for mark in "ab":
        system = [{"type": "text", "text": text} for text in (f"x-anthropic-billing-header: {mark}", "You code.")]
        story.send({"system": system}, {"content": [], "stop_reason": "end_turn"}, path="/v1/messages")
    first, second = story.run().steps
    assert first.version == second.version is not None
