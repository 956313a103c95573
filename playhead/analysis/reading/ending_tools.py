"""Recognizes the tools after which an agent stops, such as a transfer to a person. Their calls need no result.

A transfer to another agent is not one of them, because that agent should then take its turn.
"""

import re

from playhead.analysis.linking.tool_traffic import normalize_name

_DESCRIPTION_CHARS = 200  # a description says at its start what the tool does
_NAME_CHARS = 128

_ENDING_NAME = re.compile(
    r"""
      _(?:transfer|escalate|handoff|handover|hand_off|hand_over|forward|connect|route)
        (?:_(?:call|chat|conversation|user|customer|ticket))?(?:_to|_with)?(?:_a)?
        _(?:humans?|person|operator|representative|staff|live_(?:agent|support|chat))(?:_|$)
    | _human_(?:handoff|handover|transfer|escalation)$
    | _(?:escalate|transfer_call|hang_?up|hang_up_call)$
    | _(?:end|close|finish|terminate)_(?:the_)?(?:call|chat|conversation|dialog(?:ue)?)$
    | ^_(?:finish|done|terminate|task_(?:complete|completed|done)|attempt_completion|exit_loop)$
    """,
    re.VERBOSE,
)
_ENDING_DESCRIPTION = re.compile(
    r"""(?ix)
      ^\W*(?:transfer|escalate|hand|connect|pass|forward)s?\ [^.]{0,40}\b(?:to|with)\ (?:an?\ |the\ )?
        (?:human|live\ (?:agent|person|operator)|real\ person)\b(?!\ resources|-)
    | (?:^\W*|\b(?:this|it|and)\ (?:will\ )?)(?:end|terminate)s?\ the\ (?:current\ )?(?:conversation|chat|call|run)\b
    | ^\W*(?:转接?|轉接?)[至到给給]?人工
    """
)


def is_ending_tool(name: str, description: str) -> bool:
    """Whether a tool's name or description says that the run ends with it."""
    words = normalize_name(name[:_NAME_CHARS])
    if _ENDING_NAME.search(words) and "_human_resources" not in words:
        return True
    return bool(_ENDING_DESCRIPTION.search(description[:_DESCRIPTION_CHARS]))
