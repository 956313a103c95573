"""Runs of several projects that differ in one word, for the tests that keep projects apart."""

from msgspec.structs import replace

from playhead.analysis.digests import hash_strings
from playhead.config.home import Home
from playhead.recorder.recorder import Recorder
from playhead.schemas.exchange import Event, Exchange, Labels
from playhead.schemas.projects import run_id_in
from playhead.schemas.settings import Config
from support.journals import write
from support.stories import Story, tool

CANARY = "zebrafinch"


def project_story(project, word, label="ticket-1", ok=False):
    """A scored run with `word` in every text and name. Every project has the tool `look`, and the same user."""
    story = Story(run_id_in(project, label))
    tools = [tool("look", description=f"Finds a {word}."), tool(f"book_{word}")]
    talk = story.talk(f"Find my {word}", f"You handle each {word}.", tools)
    talk.uses("look", f"one {word}", city=word)
    talk.uses(f"book_{word}", f"Error: no {word}", city=word)
    talk.says(f"Sorry about the {word}")
    story.check(f"has_{word}", False)
    story.score(ok, name=f"kind_{word}", source="evaluator", note=word)
    labels = Labels(story.label, f"{word}_module", {word: word}, user="user-1", session="chat-1", project=project)
    story.exchanges = [replace(sent, labels=labels) for sent in story.exchanges]
    return story


def sent_by(project, item):
    """Return a call or an event as the proxy would record it for this project. A span gets its project later."""
    if isinstance(item, Exchange):
        run = item.labels.run and run_id_in(project, item.labels.run)
        labels = replace(item.labels, run=run, project=project)
        return replace(item, id=hash_strings(project, item.id).hex()[:16], labels=labels)
    if isinstance(item, Event):
        return replace(item, run=run_id_in(project, item.run))
    return item


def write_stories(home, stories, events=()):
    exchanges = [sent for story in stories for sent in story.exchanges]
    write(home, *exchanges, events=[*(event for story in stories for event in story.events), *events])


def store_stories(database, folder, stories, events=()):
    write_stories(Home(folder), stories, events)
    recorder = Recorder(Home(folder), database, Config())
    while recorder.take_batch():
        pass
