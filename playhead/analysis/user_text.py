"""Tells a user's own words from what a client adds to them."""

import re

# Claude Code and Codex put these blocks into the user's messages.
_CONTEXT_TAG = re.compile(r"<(system-reminder|environment_context|user_instructions)>")


def without_injected_context(text: str) -> str:
    """Remove the blocks that a client has added to a user's message."""
    kept = []
    position = 0
    while opening := _CONTEXT_TAG.search(text, position):
        closing_tag = f"</{opening[1]}>"
        end = text.find(closing_tag, opening.end())
        if end < 0:
            break
        kept.append(text[position : opening.start()])
        position = end + len(closing_tag)
    kept.append(text[position:])
    return "".join(kept).strip()
