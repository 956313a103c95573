"""Keeps credentials out of everything that is written down.

Only values that were seen in a credential's place are replaced. Text that merely looks like a key stays, since it may
be part of a signature that the provider will check.
"""

import base64
import binascii
import functools
import re
import threading
from collections.abc import Iterable, Mapping, Sequence
from urllib.parse import quote, unquote, unquote_plus, urlsplit

from msgspec.structs import replace

from playhead.schemas.exchange import REDACTED, Exchange, Headers, Labels, Request, Response
from playhead.schemas.jsontext import encodable

_SECRET_WORDS = frozenset(
    {"key", "apikey", "token", "accesstoken", "secret", "auth", "authorization", "password", "passwd"}
    | {"credential", "credentials", "cookie", "signature", "sig", "jwt", "appid"}
)
_HARMLESS_WORDS = frozenset({"idempotency", "page", "next", "continuation", "cursor", "cache", "sort", "max", "count"})
_SECRET_VARIABLE = re.compile(r"(?:^|_)(?:API_?KEY|TOKEN|SECRET|PASSWORD|(?:ACCESS|SECRET)_KEY)$", re.IGNORECASE)

# Local servers take any key, so short ones are ordinary words. Replacing those in a prompt would damage it.
_SHORTEST_IN_ERRORS, _SHORTEST_ANYWHERE = 6, 12
_STAND_INS = frozenset({"ollama", "lm-studio", "not-needed", "placeholder", "anything", "unused"})
_MOST_LEARNED = 100  # signed requests bring a new credential each time
_MARK = REDACTED.encode()


@functools.lru_cache(1024)
def names_a_secret(name: str) -> bool:
    """Whether a header, query parameter or flag of this name holds a credential."""
    words = set(re.split(r"[^a-z0-9]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "-", name).lower()))
    return not words.isdisjoint(_SECRET_WORDS) and words.isdisjoint(_HARMLESS_WORDS)


def secrets_in_environment(environment: Mapping[str, str]) -> list[str]:
    return [value for name, value in environment.items() if _SECRET_VARIABLE.search(name)]


class Scrubber:
    """Learns credentials from the places that hold them, and then removes them wherever they recur."""

    def __init__(self, secrets: Iterable[str] = ()) -> None:
        self._mutex = threading.Lock()
        self._given = {secret: _spellings_of(secret) for secret in secrets if _is_distinct(secret)}
        self._learned: dict[str, set[bytes]] = {}
        self._spellings = self._all_spellings()

    def exchange(self, exchange: Exchange) -> Exchange:
        self._learn_from_url(exchange.url)
        self._learn_from_url(exchange.request.path)
        self._learn_from_headers(exchange.request.headers)
        old, labels = exchange.request, exchange.labels
        response = exchange.response and self.response(exchange.response)
        request = Request(old.method, self.url(old.path), self._headers(old.headers), self.body(old.body), old.encoded)
        changed = request.body != old.body or (
            response and exchange.response and response.body != exchange.response.body
        )
        return replace(
            exchange,
            url=self.url(exchange.url),
            request=request,
            response=response,
            labels=Labels(
                labels.run and self.text(labels.run),
                labels.module and self.text(labels.module),
                self.tags(labels.tags),
            ),
            fault=exchange.fault and replace(exchange.fault, message=self.text(exchange.fault.message, True)),
            redacted=exchange.redacted or bool(changed),
        )

    def response(self, response: Response) -> Response:
        self._learn_from_headers(response.headers)
        is_error = response.status >= 400 or b'"error"' in response.body
        return replace(response, headers=self._headers(response.headers), body=self.body(response.body, is_error))

    def body(self, data: bytes, is_error: bool = False) -> bytes:
        for spelling in self._spellings:
            if len(spelling) >= _SHORTEST_ANYWHERE:
                data = data.replace(spelling, _MARK)
            elif is_error and spelling in data:
                edge = rb"(?:(?<![\w-])|(?<=\\[nrt]))"
                data = re.sub(edge + re.escape(spelling) + rb"(?![\w-]|\"\s*:)", _MARK, data)
        return data

    def text(self, text: str, is_error: bool = False) -> str:
        return self.body(encodable(text).encode(), is_error).decode()

    def tags(self, tags: Mapping[str, str]) -> dict[str, str]:
        return {self.text(key): self.text(value) for key, value in tags.items()}

    def url(self, url: str) -> str:
        self._learn_from_url(url)
        place, mark, query = url.partition("?")
        place = re.sub(r"^(\w+://)[^/]*@", r"\1", place)
        pairs = (pair.partition("=") for pair in query.split("&"))
        kept = (name + equals + (REDACTED if _is_secret(name, value) else value) for name, equals, value in pairs)
        return self.text(place + mark + "&".join(kept))

    def command(self, arguments: Sequence[str]) -> list[str]:
        """A command line without the values of flags such as --api-key, or of assignments such as TOKEN=."""
        kept = []
        for before, argument in zip(["", *arguments], arguments, strict=False):
            name, equals, value = argument.partition("=")
            if re.fullmatch(r"--?[\w-]+", before) and names_a_secret(before) and not argument.startswith("-"):
                self._learn(argument)
                kept.append(REDACTED)
            elif equals and re.fullmatch(r"[\w-]+", name) and names_a_secret(name):
                self._learn(value)
                kept.append(f"{name}={REDACTED}")
            else:
                kept.append(re.sub(r"\w+://\S+", lambda found: self.url(found[0]), argument))
        return [self.text(argument) for argument in kept]

    def _headers(self, headers: Headers) -> Headers:
        return tuple((name, self._header_value(name, value)) for name, value in headers)

    def _header_value(self, name: str, value: str) -> str:
        if names_a_secret(name):
            return REDACTED
        if name in ("location", "referer"):
            return self.url(value)
        return self.text(value) if len(value) >= _SHORTEST_ANYWHERE else value

    def _learn_from_headers(self, headers: Headers) -> None:
        for name, value in headers:
            if name in ("cookie", "set-cookie"):
                for cookie in value.split(";")[: 1 if name == "set-cookie" else None]:
                    if len(content := cookie.partition("=")[2].strip(' "')) >= _SHORTEST_ANYWHERE:
                        self._learn(content)
            elif names_a_secret(name):
                scheme, _, rest = value.partition(" ")
                self._learn(rest.strip() or value)
                if scheme.lower() == "basic":
                    self._learn_from_basic(rest)

    def _learn_from_basic(self, encoded: str) -> None:
        try:
            user, _, password = base64.b64decode(encoded).decode().partition(":")
        except (binascii.Error, ValueError):
            return
        self._learn(password or user)

    def _learn_from_url(self, url: str) -> None:
        for pair in url.partition("?")[2].split("&"):
            name, _, value = pair.partition("=")
            if _is_secret(name, value):
                self._learn(unquote(value))
                self._learn(unquote_plus(value))
        if "@" in url and not url.startswith("/"):
            try:
                parts = urlsplit(url)
            except ValueError:
                return
            user, password = unquote(parts.username or ""), unquote(parts.password or "")
            if user or password:
                self._learn(password or user)
                self._learn(base64.b64encode(encodable(f"{user}:{password}").encode()).decode())

    def _learn(self, secret: str) -> None:
        if not _is_distinct(secret) or secret in self._given:
            return
        with self._mutex:
            known = self._learned.pop(secret, None)
            self._learned[secret] = known or _spellings_of(secret)
            if len(self._learned) > _MOST_LEARNED:
                del self._learned[next(iter(self._learned))]
            if not known:
                self._spellings = self._all_spellings()

    def _all_spellings(self) -> list[bytes]:
        """Longest first, since one credential may hold another."""
        return sorted(set().union(*self._given.values(), *self._learned.values()), key=len, reverse=True)


def _is_distinct(secret: str) -> bool:
    return len(secret) >= _SHORTEST_IN_ERRORS and secret not in _STAND_INS and secret not in REDACTED


def _spellings_of(secret: str) -> set[bytes]:
    plain = encodable(secret)
    in_json = plain.replace("\\", "\\\\").replace('"', '\\"')
    escaped = (in_json.replace("/", "\\/"), in_json.replace("=", "\\u003d"), quote(plain, safe=""))
    return {text.encode() for text in (plain, in_json, *escaped)}


def _is_secret(name: str, value: str) -> bool:
    return bool(value) and names_a_secret(unquote(name))
