"""Finds this machine's AWS region and credentials as boto3 would, and signs calls with them.

Everything here may block, on a file or on the network, so it must not run on the event loop. botocore is optional, and
is imported only when it is needed.
"""

import functools
import importlib.util
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from playhead.schemas.exchange import Headers, Request
from playhead.schemas.urls import is_http_url
from playhead.wire import sigv4

SERVICE = "bedrock"
"""Bedrock's name in a signature."""
API_KEY_VARIABLE = "AWS_BEARER_TOKEN_BEDROCK"
DEFAULT_PROFILE = "default"
"""The profile that stands for botocore's whole search: variables, files, and then the machine's role."""
SIGNATURE_HEADERS = ("authorization", "x-amz-date", "x-amz-security-token", "x-amz-content-sha256")

_SIGNED_HEADER_PREFIXES = ("content-type", "x-amz")


class SigningError(Exception):
    """A call cannot be signed or addressed. The message tells the user why, and what to do."""


class AwsCredentials(NamedTuple):
    """One set of credentials, as it is valid now."""

    access_key: str
    secret_key: str
    token: str | None
    is_renewed: bool = False
    """Whether botocore renews them, as for SSO or a role. Each process may then hold other keys for one identity."""

    def __repr__(self) -> str:
        return "AwsCredentials(...)"


class AwsProfile:
    """The AWS settings of one profile. `environment` may have more variables than this process, from `.env`."""

    def __init__(self, name: str, environment: Mapping[str, str]) -> None:
        self._environment = environment
        self._is_default = name == DEFAULT_PROFILE
        self.name = name
        if self._is_default:
            self.name = environment.get("AWS_PROFILE") or name
        self._renewed_credentials: Any = None

    def find_region(self, preferred: str | None) -> str:
        """Return the region to call. Raises `SigningError` if none is known, since a guess could send data abroad."""
        region = preferred or self._environment.get("AWS_DEFAULT_REGION") or self._environment.get("AWS_REGION")
        region = region or self._settings.get("region")
        if not region:
            raise SigningError("no AWS region is set. Export AWS_DEFAULT_REGION, such as us-east-1, and start again")
        if not re.fullmatch(sigv4.REGION, region):
            raise SigningError(f"'{region[:40]}' is not an AWS region. Use a name such as us-east-1")
        return region

    def find_url(self, preferred_region: str | None) -> str:
        """Return the URL that boto3 would call without Playhead. Raises `SigningError`."""
        if self._get_switch("ignore_configured_endpoint_urls"):
            configured = None
        else:
            configured = self._environment.get("AWS_ENDPOINT_URL") or self._settings.get("endpoint_url")
        if configured and not is_http_url(configured):
            raise SigningError("AWS_ENDPOINT_URL or the profile's endpoint_url is not a URL. Correct it, or remove it")
        host = "bedrock-runtime-fips" if self._get_switch("use_fips_endpoint") else "bedrock-runtime"
        return configured or f"https://{host}.{self.find_region(preferred_region)}.amazonaws.com"

    def find_credentials(self) -> AwsCredentials:
        """Return the credentials, renewed if they are about to expire. Raises `SigningError`."""
        if not _has_botocore():
            raise SigningError(
                "a call to Bedrock must be signed again, which needs botocore. Install Playhead with the extra "
                "`bedrock` (pip install botocore), or use a Bedrock API key in AWS_BEARER_TOKEN_BEDROCK"
            )
        access_key = self._environment.get("AWS_ACCESS_KEY_ID")
        secret_key = self._environment.get("AWS_SECRET_ACCESS_KEY")
        if self._is_default and access_key and secret_key:
            return AwsCredentials(access_key, secret_key, self._environment.get("AWS_SESSION_TOKEN") or None)
        try:
            return self._ask_botocore()
        except SigningError:
            raise
        except Exception as error:  # Each source of credentials has its own errors, and their text may quote a secret.
            raise SigningError(
                f"the credentials of the AWS profile '{self.name}' could not be loaded ({type(error).__name__}). "
                "Check them with `aws sts get-caller-identity`, or log in again"
            ) from None

    def _ask_botocore(self) -> AwsCredentials:
        from botocore.credentials import RefreshableCredentials

        # Keys in a file are read for each call, since tools that log in rewrite the file.
        found = self._renewed_credentials or self._open_session().get_credentials()
        if found is None:
            raise SigningError(
                "Playhead found no AWS credentials to sign the call with. Start it with the agent's AWS_PROFILE or "
                "AWS_ACCESS_KEY_ID, or use a Bedrock API key in AWS_BEARER_TOKEN_BEDROCK"
            )
        is_renewed = isinstance(found, RefreshableCredentials)
        if is_renewed:
            self._renewed_credentials = found
        current = found.get_frozen_credentials()
        return AwsCredentials(current.access_key, current.secret_key, current.token, is_renewed)

    @functools.cached_property
    def _settings(self) -> dict[str, str]:
        """The profile's section of AWS's config file, with any settings that it has for Bedrock alone."""
        if not _has_botocore():
            return {}
        from botocore.exceptions import BotoCoreError

        try:
            session = self._open_session()
            settings = session.get_scoped_config()
            services = session.full_config.get("services", {}).get(settings.get("services"), {})
        except BotoCoreError:
            return {}
        return {**settings, **services.get("bedrock_runtime", {})}

    def _get_switch(self, name: str) -> bool:
        value = self._environment.get(f"AWS_{name.upper()}") or self._settings.get(name, "")
        return value.lower() == "true"

    def _open_session(self) -> Any:
        from botocore.session import Session

        return Session(profile=None if self.name == DEFAULT_PROFILE else self.name)


def sign(request: Request, url: str, region: str, credentials: AwsCredentials) -> Headers:
    """Return the headers that sign a request for `url`, which is the whole URL with the request's path."""
    from botocore.auth import SigV4Auth
    from botocore.awsrequest import AWSRequest

    signed = AWSRequest(request.method, url, data=request.body)
    for name, value in request.headers:
        if name.startswith(_SIGNED_HEADER_PREFIXES) and name not in SIGNATURE_HEADERS:
            signed.headers[name] = value  # This adds to a header that is already there.
    SigV4Auth(credentials, SERVICE, region).add_auth(signed)
    return tuple((name, signed.headers[name]) for name in SIGNATURE_HEADERS if name in signed.headers)


def _has_botocore() -> bool:
    return importlib.util.find_spec("botocore") is not None
