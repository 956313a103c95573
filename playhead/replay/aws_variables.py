"""Lets a replayed agent call Bedrock on a machine that has no AWS credentials.

AWS's SDKs send nothing until they have a region and credentials. They look for those in files, and then ask the
metadata service of the machine, which an offline replay must not do.
"""

from collections.abc import Mapping, Sequence

from playhead.replay.bindings import UpstreamBindings
from playhead.replay.matching.calls import RecordedCall
from playhead.replay.options import ReplayOptions
from playhead.schemas.settings import BEDROCK
from playhead.session.aws_variables import PLACEHOLDER_ACCOUNT, has_credentials, without_api_key
from playhead.wire.providers.registry import get_provider
from playhead.wire.sigv4 import bedrock_region

_REGION_VARIABLES = ("AWS_DEFAULT_REGION", "AWS_REGION")
_ANY_REGION = "us-east-1"


def adjust_aws_variables(
    environment: Mapping[str, str], calls: Sequence[RecordedCall], options: ReplayOptions, bindings: UpstreamBindings
) -> dict[str, str]:
    """Return a command's environment, fit for calls to Bedrock. It is left alone if a recording has no such call."""
    if calls and not any(map(_is_for_bedrock, calls)):
        return dict(environment)
    placeholders = _find_placeholders(calls, options, bindings.environment)
    return without_api_key({**environment, **placeholders}, bindings.dotenv.values)


def _find_placeholders(
    calls: Sequence[RecordedCall], options: ReplayOptions, environment: Mapping[str, str]
) -> dict[str, str]:
    """Return the variables that stand in for an AWS account, if the recording has calls to Bedrock."""
    exchanges = [call.exchange for call in calls if _is_for_bedrock(call)]
    if not exchanges or _needs_own_account(options, environment):
        return {}
    variables = PLACEHOLDER_ACCOUNT | {"AWS_EC2_METADATA_DISABLED": "true"}
    regions = [*map(environment.get, _REGION_VARIABLES), bedrock_region(exchanges[0].url)]
    region = next(filter(None, regions), _ANY_REGION)
    return variables | {name: region for name in _REGION_VARIABLES if not environment.get(name)}


def _is_for_bedrock(call: RecordedCall) -> bool:
    if call.api:  # An upstream of that name may be a gateway with another API.
        return get_provider(call.api).upstream == BEDROCK
    return call.exchange.upstream == BEDROCK


def _needs_own_account(options: ReplayOptions, environment: Mapping[str, str]) -> bool:
    """Whether the command keeps its own credentials, since its model calls or its tools may reach AWS."""
    if options.is_live and not options.model:
        return True
    if not options.is_live and not options.allow_network:
        return False
    return has_credentials(environment)
