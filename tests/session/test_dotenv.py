import asyncio

import pytest

from playhead.schemas.exchange import Request
from playhead.session.dotenv import Dotenv, DotenvTransport, find_dotenv
from playhead.session.environment import find_dotenv_urls
from support.calls import new_call

URL = {"OPENAI_BASE_URL": "http://a/v1"}


@pytest.mark.parametrize(
    ("in_file", "environment", "moved", "followed"),
    [
        (URL, {}, [], URL),
        (URL, {"OPENAI_API_BASE": "http://b"}, [], URL),
        (URL, {"OPENAI_API_BASE": "http://a/v1"}, [], {}),
        (URL, {"OPENAI_BASE_URL": "http://b"}, [], {}),
        (URL, {}, ["openai"], {}),
        ({"OPENAI_BASE_URL": "https://api.openai.com/v1/", "ANTHROPIC_BASE_URL": "<fill in>"}, {}, [], {}),
        ({"S": "http://s", "OTHER": "http://o"}, {}, [], {"S": "http://s"}),
    ],
)
def test_the_url_in_dotenv_is_used_unless_one_is_exported_or_given(in_file, environment, moved, followed):
    assert find_dotenv_urls(in_file, environment, ["S"], moved) == followed


@pytest.mark.parametrize(
    ("upstream", "url", "key", "sent"),
    [
        ("openai", "https://third.test", "from-file", True),
        ("openai", "https://third.test", "another", False),
        ("openai", "http://127.0.0.1:11434/v1", "ollama", True),
        ("anthropic", "https://first.test", "another", True),
    ],
)
def test_a_key_is_never_sent_to_a_guessed_host(upstream, url, key, sent):
    class Source(list):
        async def send(self, call):
            self.append(call)

    source, request = Source(), Request("POST", "/chat/completions", (("authorization", f"Bearer {key}"),))
    checked = DotenvTransport(source, Dotenv(values={"DEEPSEEK_API_KEY": "from-file"}), {}, {"openai"}, ())
    answer = asyncio.run(checked.send(new_call(upstream, request, url)))
    assert bool(source) == sent
    assert sent or b"--upstream openai=URL" in asyncio.run(answer.read())[0]


@pytest.mark.parametrize(
    ("command", "found"),
    [
        (["python", "app/src/agent.py"], "inner"),
        (["python", "-m", "app.src.agent"], "inner"),
        (["uvicorn", "app.src.agent:server"], "inner"),
        (["npm", "start", "x" * 5000], "outer"),
    ],
)
def test_the_file_nearest_the_script_is_read_as_people_save_it(tmp_path, command, found):
    (tmp_path / "app" / "src").mkdir(parents=True)
    (tmp_path / "app" / "src" / "agent.py").touch()
    (tmp_path / ".env").write_text("A=outer")
    (tmp_path / "app" / ".env").write_bytes(b'\xef\xbb\xbfexport A="inner" # \xc3\xdc\r\nnot a setting\r\nB=\r\n')
    assert find_dotenv(command, tmp_path).values == {"A": found}


def test_an_exported_variable_wins_inside_the_files_values(tmp_path, monkeypatch):
    monkeypatch.setenv("GATEWAY", "http://production")
    (tmp_path / ".env").write_text("GATEWAY=http://development\nOPENAI_BASE_URL=${GATEWAY}/v1")
    assert find_dotenv([], tmp_path).values["OPENAI_BASE_URL"] == "http://production/v1"


OWN, USUAL = "https://own.test/v1", "https://usual.test/v1"
PAIR = f"OPENAI_BASE_URL={OWN}\nOPENAI_API_KEY=the-key"


@pytest.mark.parametrize(
    ("files", "exported", "destination"),
    [
        *(({name: PAIR}, {}, OWN) for name in (".env.local", ".env.production", "staging.env", "config/keys")),
        ({".env.production": f"OPENAI_BASE_URL={OWN}", ".env.production.local": "KEY=the-key"}, {}, OWN),
        ({".env.local": PAIR.replace("the-key", "another"), ".env": "OPENAI_API_KEY=the-key"}, {}, USUAL),
        ({"config/.env": PAIR}, {}, OWN),
        ({".env.production": f"OPENAI_BASE_URL={OWN}", ".env.local": "OPENAI_API_KEY=the-key"}, {}, None),
        ({".env.development.local": f"OPENAI_BASE_URL={OWN}", ".env": "OPENAI_API_KEY=the-key"}, {}, None),
        ({".env.example": PAIR}, {}, USUAL),
        ({".env.local": PAIR}, {"OPENAI_BASE_URL": USUAL}, USUAL),
        ({".env.local": PAIR}, {"OPENAI_API_KEY": "the-key"}, None),
        ({".env.local": PAIR, ".env.test": PAIR.replace("own", "third")}, {}, None),
        ({".env.local": f"OPENAI_BASE_URL={OWN}", ".env": "OPENAI_API_KEY=the-key"}, {}, None),
    ],
)
def test_a_key_goes_to_the_url_that_its_file_has_or_nowhere(tmp_path, files, exported, destination):
    class Source(list):
        async def send(self, call):
            self.append(call.outgoing.url)

    (tmp_path / "config").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    dotenv, source = find_dotenv(["node", "--env-file=config/keys", "agent.js"], tmp_path), Source()
    request = Request("POST", "/chat/completions", (("authorization", "Bearer the-key"),))
    asyncio.run(DotenvTransport(source, dotenv, exported, (), ()).send(new_call("openai", request, USUAL)))
    assert source == ([destination] if destination else [])


@pytest.mark.parametrize(("mode", "is_read"), [(0o755, True), (0o777, False)])
def test_a_folder_above_is_read_unless_others_can_write_to_it(tmp_path, mode, is_read):
    (tmp_path / "app").mkdir()
    (tmp_path / ".env.local").write_text(PAIR)
    tmp_path.chmod(mode)
    assert (tmp_path / ".env.local" in find_dotenv([], tmp_path / "app").others) == is_read
