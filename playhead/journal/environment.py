"""Finds the credentials among environment variables. A hook imports this, so it needs only the standard library."""

import re
from collections.abc import Iterator, Mapping
from urllib.parse import unquote

_SECRET_VARIABLE = re.compile(r"(?:(?:^|_)(?:API_?KEY|TOKEN|SECRET|(?:ACCESS|SECRET)_KEY)|PASSWORD)$", re.IGNORECASE)
_RANDOM_RUN = re.compile(r"(?<![^\W_])(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[^\W_]{12}")
_BEARER = re.compile(r"\bBearer +([\w.~+/=-]+)")
_UNFILLED = re.compile(r"your[_ -]|[_ -]here$|change[_ -]?me", re.IGNORECASE)


def looks_random(value: str) -> bool:
    """Tells the value of an OPENAI_KEY from that of an S3_KEY."""
    return bool(_RANDOM_RUN.search(value))


def password_in(url: str) -> str | None:
    """Of any scheme, such as a database's."""
    found = re.match(r"[\w+]+://[^/:@]*:([^/]+)@", url)
    return unquote(found[1]) if found else None


def in_environment(environment: Mapping[str, str]) -> Iterator[str]:
    for name, value in environment.items():
        if _SECRET_VARIABLE.search(name) or (name.upper().endswith("_KEY") and looks_random(value)):
            if looks_random(value) or not _UNFILLED.search(value):
                yield value
        elif password := password_in(value):
            yield password
        else:  # as in the headers that a server is told to send
            yield from filter(looks_random, _BEARER.findall(value))
