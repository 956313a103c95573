"""Finds the credentials among environment variables.

The hook imports this module inside the agent, so it may use only the standard library.
"""

import re
from collections.abc import Iterator, Mapping
from urllib.parse import unquote

_SECRET_VARIABLE = re.compile(
    r"""
    (?: (?: ^ | _ ) (?: API_?KEY | TOKEN | SECRET | ACCESS_KEY | SECRET_KEY )
      | PASSWORD
      | ^ AWS_BEARER_TOKEN_ \w+
    ) $
    """,
    re.IGNORECASE | re.VERBOSE,
)
_RANDOM_WORD = re.compile(
    r"""
    (?<! [^\W_] )         # the start of a word
    (?= [A-Za-z]* \d )    # that has a digit
    (?= \d* [A-Za-z] )    # and a letter
    [^\W_]{12}            # and at least 12 characters
    """,
    re.VERBOSE,
)
_BEARER_TOKEN = re.compile(r"\bBearer +([\w.~+/=-]+)")
_TEMPLATE_VALUE = re.compile(r"your[_ -]|[_ -]here$|change[_ -]?me", re.IGNORECASE)
_URL_PASSWORD = re.compile(r"[\w+]+://[^/:@]*:([^/]+)@")


def secrets_in_environment(environment: Mapping[str, str]) -> Iterator[str]:
    """Yield the values of variables named like credentials, the passwords in URLs, and the tokens after `Bearer`.

    Such a name ends in `API_KEY`, `TOKEN`, `SECRET`, `PASSWORD`, `ACCESS_KEY` or `SECRET_KEY`. Any other name that ends
    in `_KEY` counts only if its value looks random.
    """
    for name, value in environment.items():
        if _is_secret_variable(name, value):
            if not _is_template_value(value):
                yield value
        elif password := find_url_password(value):
            yield password
        else:  # The variable may hold headers that a server is told to send.
            yield from filter(looks_random, _BEARER_TOKEN.findall(value))


def _is_secret_variable(name: str, value: str) -> bool:
    if _SECRET_VARIABLE.search(name):
        return True
    return name.upper().endswith("_KEY") and looks_random(value)


def _is_template_value(value: str) -> bool:
    """Whether a value is an unfilled placeholder, such as `your_key_here`."""
    return bool(_TEMPLATE_VALUE.search(value)) and not looks_random(value)


def looks_random(value: str) -> bool:
    """Whether a value has a long word of letters and digits.

    This tells an `OPENAI_KEY` from the path in an `S3_KEY`.
    """
    return bool(_RANDOM_WORD.search(value))


def find_url_password(url: str) -> str | None:
    """Return the password in a URL of any scheme, such as a database's."""
    match = _URL_PASSWORD.match(url)
    if not match:
        return None
    return unquote(match[1])
