"""A chain with a gate: one call writes SQL, plain code tests that it runs, and a second call explains the rows.

It uses the openai SDK. Run it with:

    playhead run -- python examples/chain_with_gates.py "Which city has the most nights booked?"

Outside Playhead, `playhead.check` records nothing.
"""

import os
import sqlite3
import sys

from openai import OpenAI

import playhead

MODEL = os.environ.get("MODEL", "gpt-4o-mini")
MAX_ATTEMPTS = 3
SCHEMA = "CREATE TABLE bookings (city TEXT, nights INTEGER)"


def call_model(client: OpenAI, module: str, messages: list[dict[str, str]]) -> str:
    headers = playhead.labels(module=module)
    completion = client.chat.completions.create(model=MODEL, messages=messages, extra_headers=headers)
    return completion.choices[0].message.content or ""


def open_database() -> sqlite3.Connection:
    database = sqlite3.connect(":memory:")
    database.executescript(f"{SCHEMA}; INSERT INTO bookings VALUES ('Rome', 5), ('Oslo', 2); PRAGMA query_only = 1")
    return database


def fetch_rows(client: OpenAI, question: str) -> list[tuple]:
    """Have the model write a query, and show it the error until the query runs."""
    database = open_database()
    messages = [
        {"role": "system", "content": f"Write one SQLite query, with no Markdown. The schema: {SCHEMA}"},
        {"role": "user", "content": question},
    ]
    for _ in range(MAX_ATTEMPTS):
        query = call_model(client, "sql-writer", messages)
        try:
            rows = database.execute(query).fetchall()
        except sqlite3.Error as error:
            playhead.check("sql runs", False, evidence=error)
            messages.append({"role": "assistant", "content": query})
            messages.append({"role": "user", "content": f"That failed: {error}"})
        else:
            playhead.check("sql runs", True)
            return rows
    sys.exit("No query ran.")


def main() -> None:
    client = OpenAI()
    question = sys.argv[1] if len(sys.argv) > 1 else "Which city has the most nights booked?"
    rows = fetch_rows(client, question)
    prompt = f"{question}\nAnswer from these rows: {rows}"
    print(call_model(client, "explainer", [{"role": "user", "content": prompt}]))


if __name__ == "__main__":
    main()
