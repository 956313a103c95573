"""A router, on the anthropic SDK: one call picks a desk, and that desk's prompt answers.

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
CHOOSE = {
    "name": "choose_desk",
    "description": "Send the message to a desk.",
    "input_schema": {"type": "object", "properties": {"desk": {"enum": list(DESKS)}}, "required": ["desk"]},
}


def main() -> None:
    client = Anthropic()
    messages = [{"role": "user", "content": sys.argv[1] if len(sys.argv) > 1 else "Where is my refund?"}]
    choice = client.messages.create(
        model=MODEL,
        max_tokens=100,
        messages=messages,
        tools=[CHOOSE],
        tool_choice={"type": "tool", "name": "choose_desk"},
    )
    desk = next(block.input["desk"] for block in choice.content if block.type == "tool_use")
    answer = client.messages.create(model=MODEL, max_tokens=500, system=DESKS[desk], messages=messages)
    print(answer.content[0].text)


if __name__ == "__main__":
    main()
