"""Short runs of one task, for the tests of why a run failed."""

from playhead.analysis.runs import LongResults, assemble_run, read_prompt_versions
from playhead.analysis.why.calls import observe_run
from playhead.analysis.why.contrast import Kinship
from playhead.analysis.why.explain import explain
from playhead.schemas.exchange import now
from playhead.schemas.stats import VersionText
from support.stories import Story


def attempt(*calls, ok, label="try", task="Renew my locker", answer="Done.", tools=(), **settings):
    """A scored run that makes these calls, one per turn. Each is a name, its arguments, and optionally its result."""
    story = Story(label, **settings)
    talk = story.talk(task, tools=tools)
    for name, arguments, *result in calls:
        talk.asks((name, arguments))
        talk.gets(*result or ["ok"])
    talk.says(answer)
    if ok is not None:
        story.score(ok)
    return story


def observe(story, label):
    readings = list({reading.step.id: reading for _, reading in story.states()}.values())
    run = assemble_run(label, readings, story.events, LongResults(), now().replace(year=2100))
    versions = read_prompt_versions(story.recording())
    texts = {version_id: VersionText(version.system, version.tools) for version_id, version in versions.items()}
    return observe_run(run, readings, texts, annotated={})


def answer_for(story, *passing):
    """Explain a story's run, given passing runs with the same task tag."""
    others = [observe(other, f"passing-{number}") for number, other in enumerate(passing)]
    return explain(observe(story, story.label), story.events, {Kinship.TAG: others})
