"""The SQL views, and the checks that keep a user's query inside them."""

import re
from pathlib import Path

import pytest

from playhead.render.terminal import csv_lines
from playhead.schemas.errors import PlayheadError
from playhead.schemas.exchange import Labels
from playhead.store.read import get_run
from playhead.store.runs import get_summary
from playhead.store.user_sql import VIEWS, run_query
from support.builders import exchange
from support.journals import everything_in, write
from support.provider import completion, question
from support.site import failed_booking
from support.stories import Story


@pytest.fixture
def sql(database):
    """A function that runs a user's query and returns its rows."""
    return lambda query: [tuple(row) for row in run_query(database, query).rows]


def test_the_views_agree_with_the_api_and_show_each_row_once(home, database, drain, sql):
    story = failed_booking("trip")
    for _ in range(2):
        write(home, *story.exchanges)
        drain()
    run = get_run(database, "trip")
    assert sql("SELECT id, title, status, cause_kind, step_count, input_tokens, cost_usd, exit_code FROM runs") == [
        ("trip", run.title, run.status, "tool_error", 5, 300, run.cost_usd, None)
    ]
    assert sql("SELECT id, parent, model, output_tokens, cached_tokens, error FROM steps ORDER BY started_at") == [
        (step.id, step.parent, step.model, 10, None, None) for step in run.steps if step.kind == "model"
    ]
    assert sql("SELECT name, arguments, result, error IS NULL FROM tool_calls ORDER BY started_at") == [
        ("get_weather", '{"city":"Rome"}', "24C", 1),
        ("book_hotel", '{"city":"Rome"}', "Error: no rooms", 0),
    ]
    assert sql("SELECT role, text FROM messages WHERE run = 'trip' ORDER BY started_at, position") == [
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
def test_the_messages_view_reads_every_api_alike(home, drain, sql, path, body):
    write(home, exchange({"model": "m"} | body, path=path))
    drain()
    assert sql("SELECT role, text FROM messages ORDER BY position") == [("system", "Be 简短"), ("user", "Hi\nthere")]


def test_the_views_show_lone_surrogates_and_all_the_history_of_a_first_request(home, database, drain, sql):
    odd = "cut \ud83d, whole 😀, spelled \\ud83d"
    mended = "cut \ufffd, whole 😀, spelled \\ud83d"
    story = Story("odd")
    talk = story.talk(odd, "Be brief.", ["look"])
    talk.messages += [{"role": "assistant", "content": "An example"}, {"role": "user", "content": "Now"}]
    talk.uses("look", odd, city="Rome")
    talk.says(odd)
    write(home, *story.exchanges, exchange({"input": ["a", "b"]}, path="/embeddings", labels=Labels("vectors")))
    drain()
    assert sql("SELECT title, step_count, duration_ms FROM runs WHERE id = 'odd'") == [
        (mended, 3, story.run().duration_ms)
    ]
    assert sql("SELECT name, result FROM tool_calls") == [("look", mended)]
    texts = [text for (text,) in sql("SELECT text FROM messages ORDER BY run, started_at, position")]
    assert texts == ["Be brief.", mended, "An example", "Now", mended, mended, "a\nb"]
    assert (get_run(database, "odd").steps[-1].text, get_summary(database, "odd").title) == (odd, odd)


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
def test_a_query_changes_nothing_and_reaches_no_file_or_server(home, database, drain, sql, upstream, tmp_path, query):
    write(home, exchange(question(), completion("Hi"), labels=Labels("mine")))
    drain()
    file = tmp_path / "mine.csv"
    file.write_text("private\n")
    server = upstream(lambda request: (200, {}, b"private\n"))
    before = everything_in(database)
    with pytest.raises(PlayheadError, match=r"reads only the store|Syntax error|Empty query"):
        sql(query.format(file=file, url=server.url))
    assert everything_in(database) == before
    assert server.seen == []
    assert list(tmp_path.glob("*.new")) == []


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
def test_ordinary_queries_pass(sql, query, rows):
    assert sql(query) == rows


def test_a_typo_and_an_oversized_result_fail_with_advice(sql):
    with pytest.raises(PlayheadError, match=r"`titel`\. Did you mean 'title'\? SHOW TABLES"):
        sql("SELECT titel FROM runs")
    with pytest.raises(PlayheadError, match="Add a LIMIT"):
        sql("SELECT repeat('x', 1000) || toString(number) FROM numbers(1000000000)")


def test_the_views_can_be_listed_and_described(sql):
    assert sql("show tables") == [(view,) for view in VIEWS]
    for view in VIEWS:
        assert "user" in [column for column, _ in sql(f"describe {view}")]


def test_the_examples_in_the_manual_run(sql):
    page = (Path(__file__).parents[2] / "docs" / "sql.md").read_text("utf-8")
    examples = re.findall(r"```sql\n(.*?)```", page, re.DOTALL)
    assert len(examples) > 2
    for query in examples:
        sql(query)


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
def test_no_cell_of_csv_output_is_a_formula(value, line):
    assert list(csv_lines([[value, None]])) == [f"{line},\r\n"]
