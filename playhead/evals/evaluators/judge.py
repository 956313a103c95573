"""The evaluator that asks a model about a run. Each call is recorded as a run of its own, with the tag `JUDGE_TAG`."""

import asyncio
import dataclasses
from collections.abc import Mapping, Sequence

from playhead.evals.evaluators.base import Evaluator
from playhead.evals.evaluators.judge_prompt import ANSWER_FORMAT, read_judgement, write_messages
from playhead.evals.evaluators.passages import Passage, read_passages
from playhead.evals.scorers import Sample, ScoreResult
from playhead.journal.entries import Sink
from playhead.replay.side_model import SideEstimate, SideModel, SidePrompt
from playhead.schemas.messages import Message
from playhead.schemas.runs import JUDGE_TAG, JUDGED_RUN_TAG
from playhead.schemas.settings import Config
from playhead.wire.neutral import JsonFormat


class Judge(Evaluator):
    """Asks `model` the question in `judge`, once for each run."""

    def __init__(self, name: str, config: Config, environment: Mapping[str, str], journal: Sink | None) -> None:
        super().__init__(name, config.evaluators[name])
        label = self.settings.model or ""
        timeout_seconds = self.settings.timeout_seconds
        self._model = SideModel(label, config, environment, journal, role="judge", timeout_seconds=timeout_seconds)

    def estimate(self, sample: Sample) -> SideEstimate | None:
        _, prompt = self._write_prompt(sample)
        if prompt.obstacle:
            return None
        return self._model.estimate(prompt)

    async def score(self, sample: Sample) -> ScoreResult:
        passages, prompt = await asyncio.to_thread(self._write_prompt, sample)
        answer = await self._model.ask(prompt)
        if answer.failure:
            result = ScoreResult.error(answer.failure)
        else:
            result = await asyncio.to_thread(read_judgement, answer.text, passages, sample)
        return dataclasses.replace(result, cost_usd=answer.cost_usd, may_retry=answer.may_retry)

    def _write_prompt(self, sample: Sample) -> tuple[list[Passage], SidePrompt]:
        passages = read_passages(sample)
        messages = write_messages(self.settings.judge or "", passages)
        return passages, prepare_judging(self._model, self.name, sample, passages, messages, ANSWER_FORMAT)

    async def close(self) -> None:
        await self._model.close()


def prepare_judging(
    model: SideModel,
    name: str,
    sample: Sample,
    passages: Sequence[Passage],
    messages: Sequence[Message],
    answer_format: JsonFormat,
) -> SidePrompt:
    """Prepare the call of the judge `name` about a sample. `messages` hold the sample's `passages`."""
    assert sample.run
    tags = {JUDGE_TAG: name, JUDGED_RUN_TAG: sample.run.id}
    recordings = [recording for recording in (sample.recording, sample.source) if recording is not None]
    prompt = model.prepare(messages, answer_format, tags, recordings, run_tags=sample.run.tags)
    if not passages and not prompt.obstacle:
        return prompt._replace(obstacle="the run has nothing to judge")
    return prompt
