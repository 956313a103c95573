"""A support chat with a wrong answer, and the means to apply one evaluator to it."""

import asyncio
import json

from playhead.config.home import Home
from playhead.config.load import load_config
from playhead.evals.evaluators.registry import create_evaluator
from playhead.evals.scorers import Sample
from support.provider import says
from support.stories import Story, tool

POLICY = "You work for Acme. Look up the policy before you quote it."
WRONG_ANSWER = "You can return it within 30 days."


def support_chat(question="How long can I return my café table?"):
    """The wrong answer is step 3."""
    story = Story("chat")
    talk = story.talk(question, system=POLICY, tools=[tool("get_policy")])
    talk.uses("get_policy", '{"returns": "90 days", "shop": "caf\\u00e9 Acme"}', city="Rome")
    talk.says(WRONG_ANSWER)
    talk.hears("Thanks!")
    talk.says("You are welcome!")
    return story


def judgement(**fields):
    answer = {"reason": "The policy says 90.", "quotes": ["within 30 days"], "step": 3, "verdict": "fail", "sure": True}
    return json.dumps(answer | fields)


def judges(**fields):
    return says(judgement(**fields))


def load(workspace, settings):
    """Load settings from a project's file, which is not in the current folder."""
    file = workspace.folder / "playhead.toml"
    file.write_text(settings)
    return load_config(Home(workspace.home), workspace.env, file)


def evaluate_each(workspace, settings, samples, journal=None, **variables):
    """Apply the evaluator `mine` to recordings or samples, one after another."""
    config = load(workspace, settings)
    evaluator = create_evaluator("mine", config, workspace.env | variables, journal)
    samples = [sample if isinstance(sample, Sample) else Sample.of(sample, config) for sample in samples]

    async def score_all():
        try:
            return [await evaluator.score(sample) for sample in samples]
        finally:
            await evaluator.close()

    return asyncio.run(score_all())


def evaluate(workspace, settings, sample=None, journal=None, **variables):
    if sample is None:
        sample = support_chat().recording()
    return evaluate_each(workspace, settings, [sample], journal, **variables)[0]
