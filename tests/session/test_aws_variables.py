"""What a command is told about AWS."""

import pytest

from playhead.session.aws_variables import PLACEHOLDER_ACCOUNT, without_api_key
from playhead.session.environment import Redirection


@pytest.mark.parametrize(
    ("config", "added"),
    [
        ("[default]\nregion = eu-west-1\n", PLACEHOLDER_ACCOUNT),
        ("not a config file", PLACEHOLDER_ACCOUNT),
        ("[default]\nsso_session = work\n", {}),
    ],
)
def test_a_command_with_an_api_key_keeps_the_account_that_its_tools_use(tmp_path, config, added):
    (tmp_path / ".aws").mkdir()
    (tmp_path / ".aws" / "config").write_text(config)
    home = {"HOME": str(tmp_path)}
    assert without_api_key(home | {"AWS_BEARER_TOKEN_BEDROCK": "dummy"}, {}) == home | added
    assert without_api_key(home, {}) == home


def test_a_gateway_for_anthropics_client_does_not_get_boto3s_calls():
    redirection = Redirection.from_environment({"ANTHROPIC_BEDROCK_BASE_URL": "https://gateway.example"})
    assert redirection.paths["AWS_ENDPOINT_URL_BEDROCK_RUNTIME"] == "bedrock"
    assert redirection.upstream_urls == {redirection.paths["ANTHROPIC_BEDROCK_BASE_URL"]: "https://gateway.example"}


def test_placeholders_do_not_hide_the_account_in_a_dotenv_file(tmp_path):
    home = {"HOME": str(tmp_path)}
    assert without_api_key(home | {"AWS_BEARER_TOKEN_BEDROCK": "dummy"}, {"AWS_ACCESS_KEY_ID": "for-s3"}) == home


def test_a_command_keeps_the_key_that_it_passes_to_openais_sdk():
    url = "https://bedrock-runtime.us-west-2.amazonaws.com/openai/v1"
    environment = {"AWS_BEARER_TOKEN_BEDROCK": "dummy", "OPENAI_BASE_URL": url}
    assert without_api_key(environment, {}) == environment
