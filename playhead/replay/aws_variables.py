"""Lets a replayed agent call Bedrock on a machine that has no AWS credentials.

AWS's SDKs send nothing until they have a region and credentials. They look for those in files, and then ask the
metadata service of the machine, which an offline replay must not do.
"""

from collections.abc import Mapping, Sequence

from playhead.replay.matching.calls import RecordedCall
from playhead.replay.options import ReplayOptions
from playhead.schemas.settings import BEDROCK
from playhead.session.aws_variables import PLACEHOLDER_ACCOUNT, has_credentials
from playhead.wire.providers.registry import get_provider
from playhead.wire.sigv4 import bedrock_region

_REGION_VARIABLES = ("AWS_DEFAULT_REGION", "AWS_REGION")
_ANY_REGION = "us-east-1"


def aws_placeholders(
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
    return BEDROCK in (call.exchange.upstream, get_provider(call.api).upstream)


def _needs_own_account(options: ReplayOptions, environment: Mapping[str, str]) -> bool:
    """Whether the command keeps its own credentials, since its model calls or its tools may reach AWS."""
    if options.is_live and not options.model:
        return True
    if not options.is_live and not options.allow_network:
        return False
    return has_credentials(environment)
