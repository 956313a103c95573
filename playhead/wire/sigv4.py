"""Reads an `authorization` header that holds an AWS signature (SigV4), and the region in a Bedrock URL."""

import re
from typing import NamedTuple
from urllib.parse import urlsplit

REGION = r"[a-z]{2,4}(?:-[a-z]+){1,3}-\d{1,2}"
"""The form of a region's name. It is strict, because a region becomes part of a host name."""

_AUTHORIZATION = re.compile(
    r"""
    AWS4-HMAC-SHA256 \s+
    Credential= (?P<access_key> [^/\s]+ ) / \d+ / (?P<region> [^/\s]* ) / (?P<service> [^/\s]+ ) /aws4_request , \s*
    SignedHeaders= [^,]* , \s*
    Signature= (?P<value> \w+ )
    """,
    re.VERBOSE,
)
_BEDROCK_HOST = re.compile(
    rf"(?:[\w-]+\.)?bedrock-runtime(?:-fips)?\.({REGION})\.(?:vpce\.)?(?:amazonaws\.com|api\.aws)"
)


class AwsSignature(NamedTuple):
    """Who signed a call, and for what."""

    access_key: str
    region: str
    service: str
    value: str


def parse_signature(authorization: str | None) -> AwsSignature | None:
    """Read an `authorization` header. The result is None if it holds anything else, such as an API key."""
    match = _AUTHORIZATION.match(authorization or "")
    if not match:
        return None
    return AwsSignature(**match.groupdict())


def bedrock_region(url: str) -> str | None:
    """Return the region of one of AWS's own Bedrock endpoints, or None for any other URL."""
    try:
        host = urlsplit(url).hostname
    except ValueError:
        return None
    match = _BEDROCK_HOST.fullmatch(host or "")
    return match[1] if match else None
