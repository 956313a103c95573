"""Adjusts a command's AWS variables, so that boto3 can call the proxy.

boto3 sends a Bedrock API key only over HTTPS, and the proxy speaks plain HTTP on loopback. So the command is not given
the key. It signs its calls instead, and the proxy sends the key in the place of the signature. A command
that reaches Bedrock through another SDK keeps the key, since its own code passes it to that SDK.
"""

import configparser
import contextlib
import re
from collections.abc import Mapping
from pathlib import Path

from playhead.proxy.aws import API_KEY_VARIABLE
from playhead.schemas.marks import PLACEHOLDER_AWS_KEY, PLACEHOLDER_KEY

PLACEHOLDER_ACCOUNT = {
    "AWS_ACCESS_KEY_ID": PLACEHOLDER_AWS_KEY,
    "AWS_SECRET_ACCESS_KEY": PLACEHOLDER_KEY,
    "AWS_SESSION_TOKEN": PLACEHOLDER_KEY,
}
"""Credentials that let an SDK sign a call, and that AWS would refuse."""

KEY_IN_DOTENV = (
    f"boto3 sends {API_KEY_VARIABLE} only over HTTPS, so it cannot call Playhead once it has loaded that key from a "
    ".env file. If your agent uses boto3, take the key out of the file and export it."
)

KEY_WAS_WITHHELD = (
    f"the command was not given {API_KEY_VARIABLE}, since boto3 sends that key only over HTTPS. If its own code reads "
    "the key, export it under another name. If it calls other AWS services with the machine's role, export "
    "AWS_SHARED_CREDENTIALS_FILE=/dev/null, so that it gets no placeholder credentials."
)

_OTHER_SDK_URLS = ("OPENAI_BASE_URL", "OPENAI_API_BASE", "ANTHROPIC_BASE_URL")
_BEDROCK_URL = re.compile(r"https://bedrock-(?:runtime|mantle)\.")
_CREDENTIAL_SOURCES = (
    *("AWS_ACCESS_KEY_ID", "AWS_PROFILE", "AWS_DEFAULT_PROFILE"),
    *("AWS_SHARED_CREDENTIALS_FILE", "AWS_WEB_IDENTITY_TOKEN_FILE"),
    *("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI", "AWS_CONTAINER_CREDENTIALS_FULL_URI"),
)
_CREDENTIALS_IN_FILE = ("aws_access_key_id", "sso_", "role_arn", "credential_process", "login_session")


def without_api_key(environment: Mapping[str, str], dotenv: Mapping[str, str]) -> dict[str, str]:
    """Copy an environment without its Bedrock API key, and with something to sign calls with in that case.

    `dotenv` holds the values that the command will load from `.env`, which a placeholder would hide.
    """
    adjusted = dict(environment)
    loaded = {**dotenv, **environment}
    if any(_BEDROCK_URL.match(loaded.get(variable, "")) for variable in _OTHER_SDK_URLS):
        return adjusted
    if adjusted.pop(API_KEY_VARIABLE, None) and not has_credentials(loaded):
        adjusted |= PLACEHOLDER_ACCOUNT
    return adjusted


def has_credentials(environment: Mapping[str, str]) -> bool:
    """Whether variables or files seem to hold AWS credentials. The role of the machine itself is not looked up."""
    if any(map(environment.get, _CREDENTIAL_SOURCES)):
        return True
    folder = Path(environment.get("HOME", "/"), ".aws")
    paths = [folder / "credentials", Path(environment.get("AWS_CONFIG_FILE") or folder / "config")]
    return any(map(_has_default_credentials, paths))


def _has_default_credentials(path: Path) -> bool:
    parser = configparser.RawConfigParser(strict=False)
    with contextlib.suppress(configparser.Error, UnicodeDecodeError):
        parser.read(path, encoding="utf-8")
    return parser.has_section("default") and any(name.startswith(_CREDENTIALS_IN_FILE) for name in parser["default"])
