"""An evaluator and an optimizer: a writer revises its draft until an editor approves it.

It uses the google-genai SDK. Run it with:

    playhead run -- python examples/evaluator_optimizer.py "A slogan for our beach holidays."
"""

import os
import sys

from google import genai

MODEL = os.environ.get("MODEL", "gemini-2.5-flash")
MAX_ROUNDS = 4
WRITER = {"system_instruction": "Write one slogan, and nothing else."}
EDITOR = {"system_instruction": "Say APPROVED, or in one line what to change."}


def main() -> None:
    request = sys.argv[1] if len(sys.argv) > 1 else "A slogan for our beach holidays."
    with genai.Client() as client:
        writer = client.chats.create(model=MODEL, config=WRITER)
        for _ in range(MAX_ROUNDS):
            draft = writer.send_message(request).text
            feedback = client.models.generate_content(model=MODEL, contents=draft, config=EDITOR).text
            if feedback.startswith("APPROVED"):
                break
            request = feedback
    print(draft)


if __name__ == "__main__":
    main()
