"""A router: one call picks a help desk, and a second call answers with that desk's prompt.

It uses the anthropic SDK. Run it with:

    playhead run -- python examples/router.py "Where is my refund?"
"""

import os
import sys

from anthropic import Anthropic

MODEL = os.environ.get("MODEL", "claude-haiku-4-5")
DESKS = {
    "billing": "You answer billing questions. Refunds take five working days.",
    "travel": "You answer questions about trips. Changes are free up to 48 hours before check-in.",
}
CHOOSE_DESK = {
    "name": "choose_desk",
    "description": "Send the message to a desk.",
    "input_schema": {"type": "object", "properties": {"desk": {"enum": list(DESKS)}}, "required": ["desk"]},
}


def main() -> None:
    client = Anthropic()
    question = sys.argv[1] if len(sys.argv) > 1 else "Where is my refund?"
    messages = [{"role": "user", "content": question}]
    choice = client.messages.create(
        model=MODEL,
        max_tokens=100,
        messages=messages,
        tools=[CHOOSE_DESK],
        tool_choice={"type": "tool", "name": "choose_desk"},
    )
    desk = next(block.input["desk"] for block in choice.content if block.type == "tool_use")
    answer = client.messages.create(model=MODEL, max_tokens=500, system=DESKS[desk], messages=messages)
    print(answer.content[0].text)


if __name__ == "__main__":
    main()
