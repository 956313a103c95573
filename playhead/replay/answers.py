"""Compares what two runs told their user, and tells whether a run got to its last answer."""

from collections.abc import Callable, Iterable
from itertools import zip_longest
from typing import NamedTuple

from playhead.analysis.conversation import Conversation, ConversationEntry
from playhead.replay.comparator import ConversationPair, RunComparator
from playhead.replay.report import ChangedAnswer
from playhead.schemas.runs import Run
from playhead.wire.providers.registry import is_conversational


class Dialogues(NamedTuple):
    """What the user and the agent said in a recording, and in its replay."""

    recorded: Conversation = Conversation()
    received: Conversation = Conversation()


class UserTurn(NamedTuple):
    """One message of the user, with all that the agent said before the next one."""

    question: str = ""
    answer: str = ""


def split_user_turns(conversation: Conversation) -> list[UserTurn]:
    questions: list[str] = []
    answers: list[list[str]] = []
    for entry in conversation.entries:
        if entry.role == "user":
            questions.append(entry.text)
            answers.append([])
        elif answers:
            answers[-1].append(entry.text)
        else:  # the agent spoke first
            questions.append("")
            answers.append([entry.text])
    return [UserTurn(question, "\n\n".join(texts)) for question, texts in zip(questions, answers, strict=True)]


def restate_dialogue(
    recorded: Conversation, pairs: Iterable[ConversationPair], comparator: RunComparator
) -> Conversation:
    """Return a recorded dialogue with each response replaced by its counterpart in a replay of single steps."""
    counterparts = {pair.recorded[0].id: pair.received[0] for pair in pairs if pair.recorded and pair.received}
    entries = []
    for entry in recorded.entries:
        if entry.role == "user":
            entries.append(entry)
            continue
        step = counterparts.pop(entry.step, None)
        if step:
            texts = dict.fromkeys([step.text, comparator.answer_in(step)])
            entries += [ConversationEntry("assistant", text, step.id) for text in texts if text.strip()]
    return Conversation(tuple(entries))


def find_changed_answers(
    dialogues: Dialogues, texts_match: Callable[[str, str], bool], was_stopped: bool
) -> list[ChangedAnswer]:
    """Compare the answers to each of the user's turns. Those that a stopped replay never got to are left out."""
    pairs = zip_longest(
        split_user_turns(dialogues.recorded), split_user_turns(dialogues.received), fillvalue=UserTurn()
    )
    changed = []
    for number, (recorded, received) in enumerate(pairs, start=1):
        if was_stopped and not received.answer:
            continue
        if not texts_match(recorded.answer, received.answer):
            question = received.question or recorded.question
            changed.append(ChangedAnswer(number, question, recorded.answer, received.answer))
    return changed


def has_finished(run: Run) -> bool:
    """Return whether a run got to its end: it did not crash, or stop at a failed model call or an unanswered tool call.

    Otherwise it has no last answer, so there is nothing that a check could fairly judge.
    """
    calls = [step for step in run.steps if is_conversational(step.api) and not step.cancelled]
    if run.exit_code or not calls:
        return False
    last_call = max(calls, key=lambda step: step.ended_at)
    if last_call.error or last_call.in_flight:
        return False
    last_ids = {last_call.id, *(step.id for step in run.steps if step.parent == last_call.id)}
    return not any(
        finding.kind == "unanswered_call" and finding.class_ != "advice" and finding.step in last_ids
        for finding in run.findings
    )
