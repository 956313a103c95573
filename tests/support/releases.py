"""Runs of a booking agent whose tool description changes from release to release."""

from msgspec.structs import replace

from playhead.schemas.exchange import Labels
from support.stories import Story, tool


def booking_release(minute, word, passed=None):
    """A run whose tool asks for `word`. If that is "nigths", the tool's call is malformed and fails."""
    story = Story(f"release-{minute}")
    story.tick(minute * 60)
    description = f"Book a room and charge the card on file, given the city and {word}, once the guest agrees."
    talk = story.talk(f"Book trip {minute}", "You book hotels.", [tool("book", description=description)])
    if word == "nigths":
        talk.uses("book", "Error: unknown argument", city=2)
    else:
        talk.uses("book", "ok", city="Rome")
    talk.says()
    if passed is not None:
        story.score(passed)
    labels = Labels(story.label, "booker", tags={"half": str(minute % 2)}, user=f"user-{minute % 3}")
    story.exchanges = [replace(sent, labels=labels) for sent in story.exchanges]
    return story
