"""A chain with a gate, on the openai SDK: write SQL, check in plain code that it runs, then explain the rows.

    playhead run -- python examples/chain_with_gates.py "Which city has the most nights booked?"

Outside Playhead, `playhead.check` only returns its second argument.
"""

import os
import sqlite3
import sys

from openai import OpenAI

import playhead

MODEL = os.environ.get("MODEL", "gpt-4o-mini")
SCHEMA = "CREATE TABLE bookings (city TEXT, nights INTEGER)"


def ask(client: OpenAI, module: str, messages: list[dict[str, str]]) -> str:
    headers = {"x-playhead-module": module}
    completion = client.chat.completions.create(model=MODEL, messages=messages, extra_headers=headers)
    return completion.choices[0].message.content or ""


def main() -> None:
    question = sys.argv[1] if len(sys.argv) > 1 else "Which city has the most nights booked?"
    client, database = OpenAI(), sqlite3.connect(":memory:")
    database.executescript(f"{SCHEMA}; INSERT INTO bookings VALUES ('Rome', 5), ('Oslo', 2); PRAGMA query_only = 1")
    messages = [
        {"role": "system", "content": f"Write one SQLite query, with no Markdown. The schema: {SCHEMA}"},
        {"role": "user", "content": question},
    ]
    for _ in range(3):
        query = ask(client, "sql-writer", messages)
        try:
            rows, problem = database.execute(query).fetchall(), None
        except sqlite3.Error as error:
            rows, problem = [], error
        if playhead.check("sql runs", problem is None, problem):
            print(
                ask(client, "explainer", [{"role": "user", "content": f"{question}\nAnswer from these rows: {rows}"}])
            )
            return
        messages += [{"role": "assistant", "content": query}, {"role": "user", "content": f"That failed: {problem}"}]
    sys.exit("No query ran.")


if __name__ == "__main__":
    main()
