"""The views, and the fence around a user's query."""

import re
from pathlib import Path

import pytest

from playhead.render.terminal import csv_lines
from playhead.schemas.errors import PlayheadError
from playhead.schemas.exchange import Labels
from playhead.store import read as reading
from playhead.store.runs import summary_of
from playhead.store.user_sql import VIEWS, run_query
from support.builders import exchange
from support.journals import everything_in, write
from support.provider import completion, question
from support.site import failed_booking
from support.stories import Story


@pytest.fixture
def ask(database):
    return lambda query: [tuple(row) for row in run_query(database, query).rows]


def test_the_views_agree_with_the_api_and_show_each_row_once(home, database, drain, ask):
    story = failed_booking("trip")
    for _ in range(2):
        write(home, *story.exchanges)
        drain()
    run = reading.get_run(database, "trip")
    assert ask("SELECT id, title, status, cause_kind, step_count, input_tokens, cost_usd, exit_code FROM runs") == [
        ("trip", run.title, run.status, "tool_error", 5, 300, run.cost_usd, None)
    ]
    assert ask("SELECT id, parent, model, output_tokens, cached_tokens, error FROM steps ORDER BY started_at") == [
        (step.id, step.parent, step.model, 10, None, None) for step in run.steps if step.kind == "model"
    ]
    assert ask("SELECT name, arguments, result, error IS NULL FROM tool_calls ORDER BY started_at") == [
        ("get_weather", '{"city":"Rome"}', "24C", 1),
        ("book_hotel", '{"city":"Rome"}', "Error: no rooms", 0),
    ]
    assert ask("SELECT role, text FROM messages WHERE run = 'trip' ORDER BY started_at, position") == [
        ("system", "You book trips."),
        ("user", "Book a room in Rome"),
        ("tool", "24C"),
        ("tool", "Error: no rooms"),
        ("assistant", "Error: no rooms"),
    ]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (
            "/chat/completions",
            {
                "messages": [
                    {"role": "developer", "content": "Be 简短"},
                    {"role": "user", "content": [{"type": "text", "text": "Hi\nthere"}]},
                ]
            },
        ),
        ("/responses", {"instructions": "Be 简短", "input": "Hi\nthere"}),
        (
            "/v1/messages",
            {"system": [{"type": "text", "text": "Be 简短"}], "messages": [{"role": "user", "content": "Hi\nthere"}]},
        ),
        (
            "/models/m:generateContent",
            {
                "systemInstruction": {"parts": [{"text": "Be 简短"}]},
                "contents": [{"parts": [{"text": "Hi"}, {"text": "there"}]}],
            },
        ),
    ],
)
def test_messages_read_alike_in_every_api(home, drain, ask, path, body):
    write(home, exchange({"model": "m"} | body, path=path))
    drain()
    assert ask("SELECT role, text FROM messages ORDER BY position") == [("system", "Be 简短"), ("user", "Hi\nthere")]


def test_half_a_character_hides_nothing_and_a_first_request_has_all_its_history(home, database, drain, ask):
    odd, mended = "cut \ud83d, whole 😀, spelled \\ud83d", "cut \ufffd, whole 😀, spelled \\ud83d"
    talk = (story := Story("odd")).talk(odd, "Be brief.", ["look"])
    talk.messages += [{"role": "assistant", "content": "An example"}, {"role": "user", "content": "Now"}]
    talk.uses("look", odd, city="Rome")
    talk.says(odd)
    write(home, *story.exchanges, exchange({"input": ["a", "b"]}, path="/embeddings", labels=Labels("vectors")))
    drain()
    assert ask("SELECT title, step_count, duration_ms FROM runs WHERE id = 'odd'") == [
        (mended, 3, story.run().duration_ms)
    ]
    assert ask("SELECT name, result FROM tool_calls") == [("look", mended)]
    said = [text for (text,) in ask("SELECT text FROM messages ORDER BY run, started_at, position")]
    assert said == ["Be brief.", mended, "An example", "Now", mended, mended, "a\nb"]
    assert (reading.get_run(database, "odd").steps[-1].text, summary_of(database, "odd").title) == (odd, odd)


@pytest.mark.parametrize(
    "query",
    [
        "DROP TABLE runs",
        "TRUNCATE TABLE steps",
        "INSERT INTO migrations (number) SELECT 99",
        "WITH a AS (SELECT 99) INSERT INTO migrations (number) SELECT * FROM a",
        "SELECT 1; TRUNCATE TABLE steps",
        "SELECT 1) ; TRUNCATE TABLE steps; SELECT (1",
        "SET readonly = 0",
        "SELECT 1 SETTINGS readonly = 0",
        "SYSTEM STOP MERGES",
        "SELECT 1 INTO OUTFILE '{file}.new'",
        "SELECT file('{file}')",
        "SELECT `\\x66ile`('{file}')",
        "SELECT arrayMap(file, ['{file}'])",
        "SELECT * APPLY file FROM (SELECT '{file}')",
        "SELECT * FROM file('{file}')",
        "SELECT * FROM '{file}'",
        "SELECT 'private' IN `{file}`",
        "DESCRIBE file('{file}')",
        "EXPLAIN SELECT file('{file}')",
        "SELECT * FROM (EXPLAIN SELECT 1)",
        "SELECT * FROM eval('SELECT fi' || 'le(''{file}'')')",
        "SELECT * FROM view(SELECT file('{file}'))",
        "SELECT * FROM url('{url}', CSV)",
        "SELECT 1 IN url('{url}', CSV)",
        "SELECT * FROM `{url}/a.csv`",
        "SELECT * FROM s3('{url}/bucket/a.csv')",
        "SELECT * FROM executable('cat {file}', TSV, 'a String')",
        "SELECT * FROM Python(database)",
        "SELECT aiGenerate('{url}')",
        "SELECT * FROM system.disks",
        "SELECT * FROM merge('system', 'disks')",
        "",
    ],
)
def test_a_query_changes_nothing_and_reaches_no_file_or_server(home, database, drain, ask, upstream, tmp_path, query):
    write(home, exchange(question(), completion("Hi"), labels=Labels("mine")))
    drain()
    (file := tmp_path / "mine.csv").write_text("private\n")
    server, before = upstream(lambda request: (200, {}, b"private\n")), everything_in(database)
    with pytest.raises(PlayheadError, match=r"reads only the store|Syntax error|Empty query"):
        ask(query.format(file=file, url=server.url))
    assert (everything_in(database), server.seen, list(tmp_path.glob("*.new"))) == (before, [], [])


@pytest.mark.parametrize(
    ("query", "rows"),
    [
        ("select 'file(''x'') SETTINGS {a:b} %s' as `a/b`; -- done", [("file('x') SETTINGS {a:b} %s",)]),
        ("WITH mine AS (SELECT number FROM numbers(3)) SELECT * FROM mine ORDER BY 1 DESC", [(2,), (1,), (0,)]),
        ("SELECT format('{}!', 1), unhex('ff'), toUInt64(-1), nan", [("1!", "\ufffd", 2**64 - 1, None)]),
        ("SELECT count() FROM steps WHERE run IN (SELECT id FROM runs) UNION ALL SELECT 0", [(0,), (0,)]),
        ("SELECT id FROM runs LIMIT 0", []),
    ],
)
def test_ordinary_queries_pass(ask, query, rows):
    assert ask(query) == rows


def test_a_mistake_and_an_endless_result_say_what_to_do(ask):
    with pytest.raises(PlayheadError, match=r"`titel`\. Did you mean 'title'\? SHOW TABLES"):
        ask("SELECT titel FROM runs")
    with pytest.raises(PlayheadError, match="Add a LIMIT"):
        ask("SELECT repeat('x', 1000) || toString(number) FROM numbers(1000000000)")


def test_every_view_and_column_is_documented_and_its_examples_run(ask):
    page = (Path(__file__).parents[2] / "docs" / "sql.md").read_text("utf-8")
    assert ask("show tables") == [(name,) for name in VIEWS]
    for view in VIEWS:
        section = page.partition(f"## {view}\n")[2].partition("\n## ")[0]
        assert [name for name, _ in ask(f"describe {view}") if f"`{name}`" not in section] == []
    assert len([ask(query) for query in re.findall(r"```sql\n(.*?)```", page, re.DOTALL)]) > 2


@pytest.mark.parametrize(
    ("value", "line"),
    [
        ("=1+1", "'=1+1"),
        ("+1", "'+1"),
        ("-x", "'-x"),
        ("@SUM(A1)", "'@SUM(A1)"),
        ("  =1", "'  =1"),
        ("＝1", "'＝1"),
        ("\tx", "'\tx"),
        ('a,"=1', '"a,""=1"'),
        ("a;=1;@SUM(A1)", "a;'=1;'@SUM(A1)"),
        ("a\n=1\n- a list", '"a\n\'=1\n- a list"'),
        ("x;+ SUM(1);-A1&B1;＝1", "x;'+ SUM(1);'-A1&B1;'＝1"),
        ("x\n- HYPERLINK(A1)", '"x\n\'- HYPERLINK(A1)"'),
        (-1.5, "-1.5"),
        (True, "true"),
        (["a"], '"[""a""]"'),
    ],
)
def test_no_cell_of_a_csv_is_a_formula(value, line):
    assert list(csv_lines([[value, None]])) == [f"{line},\r\n"]
