"""Signs calls to Bedrock again, and sends them to the right region.

An AWS signature covers the host and the path, so the one that an agent made for the proxy is of no use upstream. The
proxy never sees the agent's secret key, and must sign with its own. It does so only in these cases:

- The upstream has `aws_profile`, which lends that identity to everyone who may call the proxy.
- The caller is the proxy's own OS user, and signed with the same credentials.
- The proxy's own user had Playhead choose Bedrock, with a route, `--model` or a judge.

It never signs for another OS user, and it leaves a call with an API key as it is. If it has withheld such a key
from the command that it runs (see `session/aws_variables.py`), it sends that key instead of signing.
"""

import asyncio
import enum
import logging
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from msgspec.structs import replace

from playhead.journal.credentials import secrets_in_headers
from playhead.proxy import aws
from playhead.proxy.access import HOW_TO_SHARE
from playhead.proxy.addressing import join_url, without_headers
from playhead.proxy.aws import AwsCredentials, AwsProfile, SigningError
from playhead.proxy.transports.base import PreparedCall, UpstreamRequest
from playhead.schemas import headers as own_headers
from playhead.schemas.exchange import Headers, get_header
from playhead.schemas.marks import PLACEHOLDER_AWS_KEY
from playhead.schemas.settings import BEDROCK, BEDROCK_IN_ANY_REGION, Upstream
from playhead.wire.providers.registry import apis_of_upstream
from playhead.wire.sigv4 import AwsSignature, bedrock_region, parse_signature

log = logging.getLogger(__name__)

SHARED_VARIABLE = "PLAYHEAD_SERVER_IS_SHARED"
"""A shared `serve` sets this for itself and its child processes, whose replays and judges also act for the team."""

_Result = TypeVar("_Result")


class ProxyAudience(enum.Enum):
    """Who can call a proxy."""

    COMMAND = enum.auto()
    """The command that Playhead started, which has Playhead's environment, or Playhead itself."""
    OWNER = enum.auto()
    """Any program of the OS user who started it."""
    TEAM = enum.auto()
    """Anyone who has its token, or who can reach its port."""


class BedrockSigner:
    """Makes calls to Bedrock ready to be sent. Other calls pass without any wait."""

    def __init__(self, environment: Mapping[str, str], callers: ProxyAudience) -> None:
        self._environment = environment
        self._callers = ProxyAudience.TEAM if environment.get(SHARED_VARIABLE) else callers
        self._profiles: dict[str, AwsProfile] = {}
        self._has_named_profile = False
        # With a thread of its own, a slow renewal of credentials holds up only Bedrock's calls, and happens only once.
        self._thread = ThreadPoolExecutor(1, "aws")

    async def find_url(self, call: PreparedCall) -> str:
        """Return the call's base URL, with the region if the upstream has none. Raises `SigningError`."""
        if call.outgoing.url != BEDROCK_IN_ANY_REGION:
            return call.outgoing.url
        signature = _find_signature(call)
        region = signature.region if signature else None
        return await self._run(lambda: self._get_profile(call).find_url(region))

    async def finish(self, call: PreparedCall) -> UpstreamRequest:
        """Return the request as it is to be sent. Raises `SigningError`."""
        if call.outgoing.url == BEDROCK_IN_ANY_REGION:
            call = replace(call, outgoing=replace(call.outgoing, url=await self.find_url(call)))
        if not _needs_signature(call):
            return call.outgoing
        try:
            self._check_caller(call)
            signed, secrets = await self._run(lambda: self._authorize(call))
        except SigningError:
            if _is_sure_to_check_signatures(call):
                raise
            return call.outgoing  # A gateway or a mock may accept the call as it is.
        if call.in_flight:  # AWS quotes the session token in some errors.
            call.in_flight.capture.learn_secrets(secrets)
        return signed

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    async def _run(self, work: Callable[[], _Result]) -> _Result:
        return await asyncio.get_running_loop().run_in_executor(self._thread, work)

    def _get_profile(self, call: PreparedCall) -> AwsProfile:
        name = _get_upstream(call).aws_profile or aws.DEFAULT_PROFILE
        if name not in self._profiles:
            self._profiles[name] = AwsProfile(name, self._environment)
        return self._profiles[name]

    def _find_callers(self, call: PreparedCall) -> ProxyAudience:
        if call.settings.is_recorded_elsewhere:  # It comes from the owner's own `playhead run`.
            return ProxyAudience.COMMAND
        return self._callers

    def _check_caller(self, call: PreparedCall) -> None:
        """Raise `SigningError` if the caller may not use this proxy's AWS identity at all."""
        if get_header(call.exchange.request.headers, own_headers.GUEST):
            raise SigningError(f"this proxy belongs to another user, and signs only that user's calls. {HOW_TO_SHARE}")
        if self._find_callers(call) is ProxyAudience.TEAM and not _get_upstream(call).aws_profile:
            raise SigningError(
                "this server is shared, so it does not sign calls with its own AWS credentials. Use a Bedrock API key "
                f"in AWS_BEARER_TOKEN_BEDROCK. Or, to let every caller use them, {_advise_on_profile(call)}"
            )

    def _authorize(self, call: PreparedCall) -> tuple[UpstreamRequest, list[str]]:
        """Return the request to send, and the secrets that must stay out of its record. This may block."""
        key = self._environment.get(aws.API_KEY_VARIABLE, "").strip()
        is_for_models = call.api or _is_bedrock(call)
        if key and self._callers is ProxyAudience.COMMAND and is_for_models and not _get_upstream(call).aws_profile:
            return _with_authorization(call.outgoing, (("authorization", f"Bearer {key}"),)), [key]
        return self._sign(call)

    def _sign(self, call: PreparedCall) -> tuple[UpstreamRequest, list[str]]:
        outgoing = call.outgoing
        profile = self._get_profile(call)
        credentials = profile.find_credentials()
        signature = _find_signature(call)
        is_intended = _get_upstream(call).aws_profile or _is_chosen_by_playhead(call)
        if signature and not is_intended:
            self._check_identity(call, signature, credentials)

        region = bedrock_region(outgoing.url)
        if signature and not region:
            region = signature.region
        request = outgoing.request
        added = aws.sign(request, join_url(outgoing.url, request.path), profile.find_region(region), credentials)
        return _with_authorization(outgoing, added), [credentials.secret_key, *secrets_in_headers(added)]

    def _check_identity(self, call: PreparedCall, signature: AwsSignature, credentials: AwsCredentials) -> None:
        """Raise `SigningError` if a new signature would make the call somebody else's."""
        if signature.access_key == credentials.access_key:
            return
        # With SSO or a role, the command and Playhead each get their own temporary keys for the same profile.
        are_temporary = credentials.is_renewed and get_header(call.request.headers, "x-amz-security-token")
        if not (are_temporary and self._find_callers(call) is ProxyAudience.COMMAND and _is_bedrock(call)):
            raise SigningError(
                "the call was signed with other AWS credentials than Playhead has, and Playhead can sign only with its "
                "own. Start it with the agent's AWS_PROFILE or AWS_ACCESS_KEY_ID. Or, to use its own for every call, "
                f"{_advise_on_profile(call)}"
            )
        if not self._has_named_profile:
            self._has_named_profile = True
            log.warning("calls to Bedrock are signed with the AWS profile '%s'", self._get_profile(call).name)


def _with_authorization(outgoing: UpstreamRequest, added: Headers) -> UpstreamRequest:
    headers = (*without_headers(outgoing.request.headers, aws.SIGNATURE_HEADERS), *added)
    return replace(outgoing, request=replace(outgoing.request, headers=headers))


def _get_upstream(call: PreparedCall) -> Upstream:
    return call.settings.config.upstreams.get(call.outgoing.upstream) or Upstream(call.outgoing.url)


def _find_signature(call: PreparedCall) -> AwsSignature | None:
    return parse_signature(get_header(call.request.headers, "authorization"))


def _needs_signature(call: PreparedCall) -> bool:
    authorization = get_header(call.request.headers, "authorization")
    signature = parse_signature(authorization)
    if authorization and not (signature and signature.service == aws.SERVICE):
        return False
    if _is_chosen_by_playhead(call):
        return _is_bedrock(call)
    if signature and signature.access_key == PLACEHOLDER_AWS_KEY:
        return not call.settings.is_recorded_elsewhere  # `serve` passes a replay's calls on to that replay.
    return bool(signature or _get_upstream(call).aws_profile)


def _is_chosen_by_playhead(call: PreparedCall) -> bool:
    """Whether a route or a replay chose where the call goes, so that its caller could not have signed it."""
    return call.exchange.swapped or call.exchange.upstream != call.outgoing.upstream


def _is_bedrock(call: PreparedCall) -> bool:
    """Whether the upstream is Bedrock, going by its settings and its host."""
    upstream = _get_upstream(call)
    if call.outgoing.upstream == BEDROCK or upstream.aws_profile or bedrock_region(call.outgoing.url):
        return True
    return any(api in upstream.apis for api in apis_of_upstream(BEDROCK))


def _is_sure_to_check_signatures(call: PreparedCall) -> bool:
    if bedrock_region(call.outgoing.url) or _get_upstream(call).aws_profile:
        return True
    return _is_bedrock(call) and not _is_chosen_by_playhead(call)


def _advise_on_profile(call: PreparedCall) -> str:
    return f'set aws_profile = "{aws.DEFAULT_PROFILE}" under [upstreams.{call.outgoing.upstream}] in playhead.toml'
