"""Decides who speaks for the user after each of the agent's answers: the recording, or the simulator.

- While the agent's answer is the recorded one, the recorded turn follows, and the simulator is not asked.
- After any other answer, the simulator says whether the next recorded message still fits, whether the user is done, or
  what the user writes instead.
- Only the run's dialogue has a user. A sub-agent, a side call and a stage of a chain get their input from code.
"""

from collections.abc import Sequence

from playhead.analysis.conversation import Conversation
from playhead.replay.engine.turns import RecordedConversation
from playhead.replay.simulation.prompts import UserMove
from playhead.replay.simulation.simulator import Simulator

_EXTRA_MESSAGES = 5  # how many more messages the simulator may write than the recorded user did


def find_user_conversations(
    conversations: Sequence[RecordedConversation], dialogue: Conversation
) -> dict[RecordedConversation, int]:
    """Find the conversations after which the engine can add a turn of the user.

    Each comes with the number of messages that the user had sent by then. A conversation must hold a user's message
    and all the answers to it. The user's next message, if there is one, must continue its history.
    """
    by_step = {turn.step.id: conversation for conversation in conversations for turn in conversation.turns}
    found: dict[RecordedConversation, int] = {}
    current = None
    sent_count = 0
    for entry in dialogue.entries:
        conversation = by_step.get(entry.step)
        is_from_user = entry.role == "user"
        continues = conversation is current or (is_from_user and conversation and conversation.follows is current)
        if current and not continues:
            found.pop(current, None)
        if is_from_user:
            sent_count += 1
            current = conversation
            if conversation:
                found[conversation] = sent_count
    return found


class SimulatedUser:
    """The user of one conversation, who has sent `sent_count` of the recorded messages so far."""

    def __init__(self, simulator: Simulator, sent_count: int) -> None:
        self._simulator = simulator
        self._recorded_messages = simulator.plan.dialogue.user_turns
        self._sent_count = sent_count

    async def next_move(self) -> str | UserMove:
        """Return the user's new message, or what the user does instead. Raises InconclusiveError if that is unknown."""
        unsent = self._recorded_messages[self._sent_count :]
        move = await self._simulator.user_turn(next(iter(unsent), None))
        max_messages = len(self._recorded_messages) + _EXTRA_MESSAGES
        if self._simulator.summary.user_turns > max_messages:
            self._simulator.give_up(f"the simulated user was not done after {max_messages} messages")
        return move

    def take_recorded_message(self) -> str:
        """Return the next recorded message, which then counts as sent."""
        self._sent_count += 1
        return self._recorded_messages[self._sent_count - 1]
