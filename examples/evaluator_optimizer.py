"""An evaluator and an optimizer, on the google-genai SDK: a writer drafts until an editor approves.

playhead run -- python examples/evaluator_optimizer.py "A slogan for our beach holidays."
"""

import os
import sys

from google import genai

MODEL = os.environ.get("MODEL", "gemini-2.5-flash")
MOST_ROUNDS = 4


def main() -> None:
    request = sys.argv[1] if len(sys.argv) > 1 else "A slogan for our beach holidays."
    with genai.Client() as client:
        writer = client.chats.create(model=MODEL, config={"system_instruction": "Write one slogan, and nothing else."})
        editor = {"system_instruction": "Say APPROVED, or in one line what to change."}
        for _ in range(MOST_ROUNDS):
            draft = writer.send_message(request).text
            request = client.models.generate_content(model=MODEL, contents=draft, config=editor).text
            if request.startswith("APPROVED"):
                break
    print(draft)


if __name__ == "__main__":
    main()
