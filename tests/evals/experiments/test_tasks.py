import csv
import io
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from playhead.evals.experiments.tasks import read_tasks
from playhead.schemas.errors import PlayheadError

ROWS = [
    {"id": "1", "tier": "easy", "input": '北京, "天气"; 好吗\n第二行'},
    {"id": "2", "tier": "hard", "input": "$(touch x) {id}"},
]


def sheet(rows=ROWS, separator=",", ending="\n", heads=None):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator, lineterminator=ending)
    writer.writerows([heads or rows[0], *(row.values() for row in rows)])
    return text.getvalue()


@pytest.fixture
def read(tmp_path):
    def read(content, name="tasks.csv", used=("input",), **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_tasks(tmp_path / name, used, **options)

    return read


SAVED = {
    "semicolons": sheet(separator=";", ending="\r\n").encode("utf-8-sig"),
    "unicode text": sheet(separator="\t", ending="\r\n").encode("utf-16"),
    "no mark": sheet().encode("utf-16-be"),
    "gbk": sheet(ending="\r\n").encode("gbk"),
    "old mac": sheet(ending="\r"),
    "title": f"Our tasks, by tier;;\n;;\n{sheet(separator=';')};;\n\n",
    "title that is a column's name": f"Input\n{sheet()}",
    "declared separator": f"sep=|\n{sheet(separator='|')}",
    "headers": sheet(heads=[" ID", "Tier\xa0", "INPUT"]),
    "joined": sheet(ROWS[:1]) + sheet(ROWS[1:]),
    "sorted": sheet(ROWS[::-1]),
    "empty columns": sheet([{"": "", **row, " ": ""} for row in ROWS]),
    "fenced": f"```csv\n{sheet()}```\n",
    "json lines": "\r\n\r\n".join(json.dumps({key.title(): one for key, one in row.items()}) for row in ROWS),
}


@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
def test_a_file_reads_the_same_however_it_is_saved(read, content):
    task_set = read(content)
    assert [task.row for task in task_set.tasks] == ROWS
    assert task_set.hash == read(sheet()).hash


@given(
    st.lists(st.text('ab ,;|"\n中é', max_size=8).map(lambda text: f"x{text}"), min_size=1, max_size=5),
    st.sampled_from(",;\t"),
    st.booleans(),
)
def test_any_text_comes_back_as_a_spreadsheet_wrote_it(tmp_path_factory, texts, separator, has_ids):
    path = tmp_path_factory.getbasetemp() / "any.csv"
    path.write_text(
        sheet([({"id": n} if has_ids else {}) | {"input": text} for n, text in enumerate(texts)], separator)
    )
    assert [task.text("input") for task in read_tasks(path, ["input"]).tasks] == texts


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("你好", "gbk"), ("难", "gbk"), ("用Python写API", "gbk"), ("Müller", "cp1252"), ("informações é “já”", "cp1252")],
)
def test_gbk_and_windows_1252_are_guessed_with_a_warning_that_quotes_a_line(read, text, encoding):
    task_set = read(("input\n" + "".join(f"{text} {n}\n" for n in range(30))).encode(encoding))
    assert task_set.tasks[0].title == f"{text} 0"
    assert f"“{text} 0”" in task_set.warnings[0]


@pytest.mark.parametrize(
    ("text", "encoding"), [("東京の天気はどう", "cp932"), ("Какая погода", "cp1251"), ("台北的天氣", "big5")]
)
def test_another_code_page_must_be_named(read, text, encoding):
    content = f"input\n{text}\n".encode(encoding)
    with pytest.raises(PlayheadError, match=r"line 2 is not UTF-8.*name its encoding"):
        read(content)
    assert read(content, encoding=encoding).tasks[0].title == text


@pytest.mark.parametrize("text", ["it’s fine", "It is 20°C outside", "The room costs £5 a night"])
def test_a_windows_1252_file_with_one_special_character_is_not_taken_for_chinese(read, text):
    assert read(f"input\n{text}\n".encode("cp1252")).tasks[0].title == text


def test_a_utf8_file_with_one_damaged_line_is_refused_and_not_garbled(read):
    with pytest.raises(PlayheadError, match="line 3 is not UTF-8"):
        read("input\ncafé crème brûlée\n".encode() + b"caf\xe9\n")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("id,input\n1,a, b\n", "line 2 has more cells than the header has names (id, input)"),
        ("input,expected,notes\na,b,\nHello, who?,a bot,\n", "line 3 has more cells"),
        ("input,expected,,\nHello, who?,a bot,,\n", "line 2 has more cells"),
        (
            'id\tinput\n1\t"a\n2\tb\n3\t12"\n',
            "line 2: a cell starts with a double quote, and continues over the next lines",
        ),
        ('{"tasks": [{"input": "a"}]}', "a list under 'tasks'"),
        ('id,input\n1,a\n2,"b\n3,c\n', "line 3: a cell starts with a double quote"),
        ("id,input\n1,a\n1,b\n", "line 3 has the id '1', as line 2 has"),
        ("id,input\n1,a\n,b\n", "line 3 has no id"),
        ("id,input\n1,a\nTotal,\n", "line 3 has nothing under input"),
        ("input,Input\na,b\n", "two columns named 'input'"),
        ("id,inptu\n1,a\n", "no column for {input}. Did you mean inptu?"),
        ("input\n", "has no task"),
        (b"PK\x03\x04", "is a workbook"),
        ("input\n早上好，北京的天气怎么样\n".encode() + b"caf\xe9\n", "line 3 is not UTF-8"),
        ('{"input": "a"}\n\n{"input": b}', "line 3 is not JSON"),
        ('{"input": "a"}\n{"id": 2}', "line 1 has no id"),
        ('{"input": "a"}\n"b"', "line 2 is not a plain JSON object"),
        ('{"input": ' + "[" * 100_000, "not a plain JSON object"),
        ('{"input": "a\\u0000"}', "has a NUL"),
        ("input\n" + "é" * 200_000, "line 2 is over 100,000 bytes"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_is_ambiguous_is_refused_with_its_cause(read, content, cause):
    with pytest.raises(PlayheadError) as refusal:
        read(content)
    assert cause in str(refusal.value)


@pytest.mark.parametrize(
    ("content", "rows", "guess"),
    [
        (
            "q,a\nx,y\nz,input\n",
            [{"q": "x", "a": "y"}, {"q": "z", "a": "input"}],
            "line 1 is read as the header: q, a",
        ),
        (
            "Tasks\nid;q\n1;x\n",
            [{"id": "1", "q": "x"}],
            "line 2 is read as the header, and what is above it as a title",
        ),
        (
            "input,note\n    return x,\n#include <a>\n",
            [{"input": "    return x", "note": ""}, {"input": "#include <a>", "note": ""}],
            None,
        ),
        ("Tasks, v2\nid,input\n1,x\n", [{"id": "1", "input": "x"}], "line 2 is read"),
        (',id, input\n0,1, "a, b"\n', [{"id": "1", "input": "a, b"}], None),
    ],
)
def test_no_row_is_lost_and_a_header_that_is_a_guess_is_shown(read, content, rows, guess):
    task_set = read(content, used=())
    assert [task.row for task in task_set.tasks] == rows
    if guess is None:
        assert task_set.warnings == []
    else:
        [warning] = task_set.warnings
        assert guess in warning


def test_one_column_may_have_commas_if_its_name_is_known(read):
    assert read("input\nGiven name, id, tier, write SQL\n").tasks[0].title == "Given name, id, tier, write SQL"
    with pytest.raises(PlayheadError, match="line 2 has more cells"):
        read("question\nHi, who are you\nYes, please\n", used=())


def test_tiers_merge_across_spellings_and_tasks_are_numbered(read):
    task_set = read("tier,input\nHard,a\n\nhard ,b\n,c\n")
    assert [(task.id, task.tier) for task in task_set.tasks] == [("1", "Hard"), ("2", "Hard"), ("3", "(no tier)")]


def test_a_quote_is_text_in_tabs_that_no_spreadsheet_wrote(read):
    assert read('id\tinput\n1\t"Hi", he said\n').tasks[0].title == '"Hi", he said'


def test_the_examples_have_tasks_in_tiers_with_the_right_answers():
    from playhead.demo.ablation import agent, model

    task_set = read_tasks(Path(agent.__file__).with_name("tasks.csv"))
    assert len({task.title for task in task_set.tasks}) == 200
    assert task_set.tiers == ["easy", "medium", "hard"]
    for task in task_set.tasks:
        voucher = (note for guest, note in agent.MEMORY.items() if f"uest {guest} " in task.title)
        assert model.correct_price("\n".join([task.title, *agent.HANDBOOK, *voucher])) == int(task.text("expected"))
