import pytest

from playhead.schemas.errors import PlayheadError
from playhead.session.environment import Redirection, point_at_proxy


def test_a_url_that_either_variable_held_becomes_the_upstream():
    redirection = Redirection.from_environment({"OPENAI_API_BASE": "http://a/v1", "ANTHROPIC_BASE_URL": ""})
    assert redirection.upstream_urls == {"openai": "http://a/v1"}
    assert redirection.upstream_names["OPENAI_BASE_URL"] == redirection.upstream_names["OPENAI_API_BASE"] == "openai"


def test_two_variables_that_disagree_keep_their_own_upstreams():
    redirection = Redirection.from_environment(
        {"OPENAI_BASE_URL": "http://a", "OPENAI_API_BASE": "http://b", "S": "http://s"}, ["S"]
    )
    assert redirection.upstream_urls == {"openai": "http://a", "via-openai-api-base": "http://b", "via-s": "http://s"}
    assert redirection.custom_paths == {"OPENAI_API_BASE": "via-openai-api-base", "S": "via-s"}


@pytest.mark.parametrize(("environment", "said"), [({}, "not set"), ({"S": "localhost:1"}, "does not hold a URL")])
def test_via_needs_a_url(environment, said):
    with pytest.raises(PlayheadError, match=said):
        Redirection.from_environment(environment, ["S"])


def test_the_command_does_not_ask_a_company_proxy_for_loopback():
    pointed = point_at_proxy("http://127.0.0.1:1", {}, {"HTTP_PROXY": "http://p", "NO_PROXY": "corp.test"})
    assert pointed["no_proxy"] == pointed["NO_PROXY"] == "corp.test,127.0.0.1"
