"""Extracts from a run what its user and its main agent said to each other.

A run's model calls form *threads*, in which each call continues the one before. Sub-agents are left out, and so are
side calls, such as one that names the chat or screens a message. Of the threads that remain:

- If one has several user turns, the run is a chat, and the thread with the most turns is the dialogue.
- Otherwise the run is a task. It may pass through several stages, so the request comes from the first thread and the
  answer from the last.

Other threads of the same agent belong to the dialogue too, since an agent may start each turn with an empty history.
History that was already in a thread's first request is not part of this run, and is left out.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from msgspec import Struct

from playhead.analysis.boilerplate import own_words
from playhead.analysis.coding_agents import is_side_call_of_coding_agent
from playhead.analysis.reading.link_records import ANSWER_TOOLS
from playhead.analysis.reading.tool_results import is_text_result
from playhead.formats.recording import Recording
from playhead.schemas.messages import Message
from playhead.schemas.readings import tool_step_id
from playhead.schemas.runs import Run
from playhead.schemas.steps import Step
from playhead.wire.neutral import Prompt
from playhead.wire.providers.registry import is_conversational
from playhead.wire.requests import PromptReader
from playhead.wire.values import find_media, to_text

_INSTRUCTION_CHARS = 300  # a prompt says at its start what it is for
_SIDE_TASK = re.compile(
    r"""(?ix)
      \b(?:write|generate|create|suggest|give|make|extract|provide)\b[^.\n]{0,40}\btitle\b
    | \b(?:title\ (?:generator|this)|classif(?:y|ier)|guardrail|moderation|jailbreak)\b
    | \b(?:summari[sz]e|name|rate|grade)\ (?:this|the)\ (?:\w+\ )?(?:conversation|chat|dialogue)\b
    | \b(?:follow-up|suggested)\ (?:questions|replies|prompts)\b
    """
)


class ConversationEntry(Struct, frozen=True):
    """Something that the user or the agent said."""

    role: Literal["user", "assistant"]
    """Who said it."""
    text: str
    """What was said."""
    step: str
    """The id of the model step that was sent the user's text, or that wrote the agent's."""


class Conversation(Struct, frozen=True):
    """The dialogue between a run's user and its main agent."""

    entries: tuple[ConversationEntry, ...] = ()
    """What was said, in order."""

    @property
    def user_turns(self) -> list[str]:
        return [entry.text for entry in self.entries if entry.role == "user"]

    @property
    def answers(self) -> list[str]:
        """Each text that the agent showed the user. One turn may have several, with tool calls between them."""
        return [entry.text for entry in self.entries if entry.role == "assistant"]


class _Thread(NamedTuple):
    """A chain of model calls, with what was said in it."""

    first: Step
    last: Step
    said: Conversation
    is_side_call: bool

    @property
    def agent(self) -> tuple[str | None, str | None]:
        return self.first.module, self.first.version


def read_conversation(run: Run, recording: Recording) -> Conversation:
    """Return the main agent's dialogue with the user, without system text, tool results, retries or other agents."""
    threads = _DialogueReader(run, recording).read()
    threads = [thread for thread in threads if not thread.is_side_call] or threads
    if not threads:
        return Conversation()
    main = max(threads, key=lambda thread: (len(thread.said.user_turns) or 1, thread.last.ended_at))
    dialogue = _threads_of_same_agent(main, threads)
    entries = [entry for thread in dialogue for entry in thread.said.entries]

    if len(dialogue) == 1 and _is_later_stage(main, threads[0]):
        request = [entry for entry in threads[0].said.entries if entry.role == "user"]
        entries = request + [entry for entry in entries if entry.role == "assistant"]
    return Conversation(tuple(entries))


def _threads_of_same_agent(main: _Thread, threads: Sequence[_Thread]) -> list[_Thread]:
    """Return the main thread, and those that its agent held before or after it. Parallel ones are no dialogue."""
    chosen: list[_Thread] = []
    for thread in threads:
        if thread is main:
            chosen.append(thread)
        elif thread.agent == main.agent and not _overlap(thread, main):
            if chosen and _overlap(thread, chosen[-1]):
                continue
            # With no prompt and no tools, nothing shows that two threads have the same agent.
            if thread.first.version and thread.said.user_turns != main.said.user_turns:
                chosen.append(thread)
    return chosen


def _overlap(one: _Thread, other: _Thread) -> bool:
    return one.first.started_at < other.last.ended_at and other.first.started_at < one.last.ended_at


def _is_later_stage(main: _Thread, first: _Thread) -> bool:
    """Whether the main thread works on what an earlier one produced, so that its input is not the user's own."""
    if len(main.said.user_turns) != 1 or not first.said.user_turns or _overlap(main, first):
        return False
    return main.said.user_turns[0] not in first.said.user_turns[0]


class _DialogueReader:
    """Finds the threads of a run, and reads what each call adds to its thread."""

    def __init__(self, run: Run, recording: Recording) -> None:
        self._recording = recording
        self._reader = PromptReader(is_bounded=False)
        self._steps = {step.id: step for step in run.steps}
        self._asked_for_tools = {step.parent for step in run.steps if step.tool}
        self._continued = {step.parent for step in run.steps if step.kind == "model"}

    def read(self) -> list[_Thread]:
        """Return the threads in the order in which they began. Of a thread that forks, the longest branch counts."""
        roots: dict[str, str] = {}  # by step, the first step of its thread
        lengths: dict[str, int] = {}  # by step, the number of calls up to it
        ends: dict[str, list[Step]] = {}  # by thread, the steps at which it may end
        for step in self._calls():
            if step.parent in roots:
                roots[step.id] = roots[step.parent]
                lengths[step.id] = lengths[step.parent] + 1
            else:
                roots[step.id] = roots.get(step.retry_of or "", step.id)
                lengths[step.id] = 1
            ends.setdefault(roots[step.id], []).append(step)

        threads = []
        for steps in ends.values():
            last = max(steps, key=lambda step: (lengths[step.id], not step.error, step.n))
            threads.append(self._read_thread(last, lengths[last.id]))
        return threads

    def _calls(self) -> Iterator[Step]:
        """Yield the model calls, other than those of sub-agents and of side tasks that borrow another's history."""
        left_out: set[str] = set()
        for step in self._steps.values():
            if not is_conversational(step.api):
                continue
            if step.spawned_by or step.parent in left_out or self._borrows_history(step):
                left_out.add(step.id)
            else:
                yield step

    def _borrows_history(self, step: Step) -> bool:
        if step.linked_by == "call_id":  # a judge's request only quotes the calls of the turn that it judges
            messages = self._prompt(step).messages
            return not any(message.role == "assistant" or message.results for message in messages)
        return bool(step.handoff) and step.id not in self._continued and _has_side_task(self._prompt(step))

    def _read_thread(self, last: Step, length: int) -> _Thread:
        steps = [last]
        for _ in range(length - 1):
            steps.append(self._steps[steps[-1].parent or ""])
        steps.reverse()

        entries = []
        before = Prompt()
        for position, step in enumerate(steps):
            prompt = self._prompt(step)
            user_text = self._new_user_text(step, prompt, before) if position else _opening_text(prompt)
            if user_text:
                entries.append(ConversationEntry("user", user_text, step.id))
            entries += [ConversationEntry("assistant", text, step.id) for text in self._answers(step)]
            before = prompt
        is_side_call = length == 1 and (_has_side_task(before) or self._serves_coding_agent(last, before))
        return _Thread(steps[0], last, Conversation(tuple(entries)), is_side_call)

    def _serves_coding_agent(self, step: Step, prompt: Prompt) -> bool:
        call = self._recording.call(step.id)
        if not call:
            return False
        exchange, _ = call
        return is_side_call_of_coding_agent(exchange.request.headers, prompt)

    def _prompt(self, step: Step) -> Prompt:
        call = self._recording.call(step.id)
        if not call or not step.api:
            return Prompt()
        exchange, body = call
        return self._reader.read(step.api, exchange.request, body)

    def _new_user_text(self, step: Step, prompt: Prompt, before: Prompt) -> str:
        """Return what the user has said since the response of the step before, whose request was `before`."""
        if step.linked_by == "handoff":  # the next agent is sent the same user messages again
            return ""
        text = _user_text(_latest_input(prompt.messages))
        earlier_text = _user_text(_latest_input(before.messages))
        parent = self._steps[step.parent or ""]
        if step.linked_by == "history" and len(prompt.messages) == len(before.messages):
            # The agent has appended the response and what followed it to its last message.
            appended = text.removeprefix(earlier_text)
            _, response, rest = appended.partition(parent.text.strip() or appended)
            text = (rest if response else appended).strip()
        if parent.id in self._asked_for_tools and is_text_result(text):
            return ""
        return text

    def _answers(self, step: Step) -> Iterator[str]:
        """Yield a response's text, and the arguments of each call that delivers its final answer."""
        if step.error:
            return
        is_call_in_text = step.id in self._asked_for_tools and not step.tool_calls
        text = step.text or step.refusal or ""
        if text.strip() and not is_call_in_text:
            yield text
        for position, call in enumerate(step.tool_calls):
            tool_step = self._steps.get(tool_step_id(step.id, position))
            if not tool_step or not tool_step.tool:
                continue
            if tool_step.tool.state == "answer" or (call.name.startswith(ANSWER_TOOLS) and not tool_step.error):
                yield to_text(call.arguments)


def _has_side_task(prompt: Prompt) -> bool:
    """Whether a request looks like a job on the side of a chat. Such a job has no tools to choose from."""
    if prompt.tools and not prompt.forces_a_tool:
        return False
    if prompt.max_output_tokens == 1:  # a probe, as of a quota
        return True
    instructions = [message for message in prompt.messages if message.role == "system"] or prompt.messages[-1:]
    return any(_SIDE_TASK.search(message.text[:_INSTRUCTION_CHARS]) for message in instructions)


def _opening_text(prompt: Prompt) -> str:
    """Return the user's words that a thread's first request answers. Tool results may have come after them."""
    if text := _user_text(_latest_input(prompt.messages)):
        return text
    earlier_texts = (_user_text([message]) for message in reversed(prompt.messages))
    return next(filter(None, earlier_texts), "")


def _latest_input(messages: Sequence[Message]) -> Sequence[Message]:
    """Return the messages after the model's last response. A prefill at the end is no response."""
    end = len(messages)
    while end and messages[end - 1].role == "assistant":
        end -= 1
    start = end
    while start and messages[start - 1].role != "assistant":
        start -= 1
    return messages[start:end]


def _user_text(messages: Iterable[Message]) -> str:
    """Join what the user wrote in these messages. An attachment that came with no words is named by its type."""
    texts = []
    for message in messages:
        if message.role != "user":
            continue
        text = own_words(message).strip()
        if not text and not message.results:
            text = " ".join(f"[{media.media_type}]" for media in find_media([message]))
        texts.append(text)
    return "\n\n".join(filter(None, texts))
