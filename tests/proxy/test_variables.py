import pytest

from playhead.proxy.dotenv_file import Dotenv, find_dotenv
from playhead.proxy.variables import Redirection, pointed_at, urls_in_dotenv
from playhead.schemas.errors import PlayheadError


def test_a_url_that_either_variable_held_becomes_the_upstream():
    redirection = Redirection.of({"OPENAI_API_BASE": "http://a/v1", "ANTHROPIC_BASE_URL": ""})
    assert redirection.urls == {"openai": "http://a/v1"}
    assert redirection.names["OPENAI_BASE_URL"] == redirection.names["OPENAI_API_BASE"] == "openai"


def test_two_variables_that_disagree_keep_their_own_upstreams():
    redirection = Redirection.of({"OPENAI_BASE_URL": "http://a", "OPENAI_API_BASE": "http://b", "S": "http://s"}, ["S"])
    assert redirection.urls == {"openai": "http://a", "via-openai-api-base": "http://b", "via-s": "http://s"}
    assert redirection.unusual == {"OPENAI_API_BASE": "via-openai-api-base", "S": "via-s"}


@pytest.mark.parametrize(("environment", "said"), [({}, "not set"), ({"S": "localhost:1"}, "does not hold a URL")])
def test_via_needs_a_url(environment, said):
    with pytest.raises(PlayheadError, match=said):
        Redirection.of(environment, ["S"])


def test_the_command_does_not_ask_a_company_proxy_for_loopback():
    pointed = pointed_at("http://127.0.0.1:1", {}, {"HTTP_PROXY": "http://p", "NO_PROXY": "corp.test"})
    assert pointed["no_proxy"] == pointed["NO_PROXY"] == "corp.test,127.0.0.1"


URL = {"OPENAI_BASE_URL": "http://a/v1"}
WITH_KEY = URL | {"OPENAI_API_KEY": "from-file"}


@pytest.mark.parametrize(
    ("in_file", "environment", "moved", "followed"),
    [
        (WITH_KEY, {}, [], URL),
        (WITH_KEY, {"OPENAI_API_KEY": "from-file"}, [], URL),
        (WITH_KEY, {"OPENAI_BASE_URL": "http://b"}, [], {}),
        (URL, {}, ["openai"], {}),
        ({"OPENAI_BASE_URL": "https://api.openai.com/v1/"}, {}, [], {}),
        ({"S": "http://s", "OTHER": "http://o"}, {}, [], {"S": "http://s"}),
    ],
)
def test_the_url_in_a_dotenv_file_is_followed(in_file, environment, moved, followed):
    assert urls_in_dotenv(Dotenv(values=in_file), environment, ["S"], moved) == followed


@pytest.mark.parametrize(("in_file", "environment"), [(URL, {}), (WITH_KEY, {"OPENAI_API_KEY": "exported"})])
def test_a_key_is_never_sent_to_a_guessed_host(in_file, environment):
    with pytest.raises(PlayheadError, match="export OPENAI_BASE_URL, or add --upstream openai=URL"):
        urls_in_dotenv(Dotenv(values=in_file), environment, [], [])


def test_the_dotenv_file_nearest_the_script_is_read_as_people_save_it(tmp_path):
    (tmp_path / "app" / "src").mkdir(parents=True)
    (tmp_path / ".env").write_text("A=outer")
    (tmp_path / "app" / ".env").write_bytes(
        b'\xef\xbb\xbfexport A="inner" # \xc3\xdc\xd4\xbf\r\nnot a setting\r\nB=\r\n'
    )
    assert find_dotenv(["python", "app/src/agent.py"], tmp_path).values == {"A": "inner"}
    assert find_dotenv(["npm", "start"], tmp_path / "app" / "src").values == {"A": "inner"}
    assert find_dotenv(["npm", "start"], tmp_path).values == {"A": "outer"}
