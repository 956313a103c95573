"""The store of a team's server, which a command reaches through the dashboard's port."""

import importlib.metadata
import inspect
import ssl
from collections.abc import Callable
from http import HTTPStatus
from typing import Any, Concatenate, TypeVar, get_type_hints
from urllib.parse import urlsplit

import httpx2

from playhead.operations.catalog import PERMISSIONS
from playhead.operations.local import LocalStore
from playhead.operations.messages import MEDIA_TYPE, PATH, VERSION_HEADER, ReceivedBody, write_message
from playhead.operations.store import P, T
from playhead.proxy.access import is_loopback
from playhead.schemas import jsontext
from playhead.schemas.errors import NotFoundError, PlayheadError
from playhead.store.database import Database, StoreError
from playhead.wire.values import as_dict

# A deletion or an import can wait ten minutes for the server's recorder.
_TIMEOUT = httpx2.Timeout(900, connect=10)
_GREETING_TIMEOUT_SECONDS = 20
_MAX_ERROR_BYTES = 2**16

_Result = TypeVar("_Result")


class ServerStore:
    """A `Store` that has a server call each function, under the role and the project of the token.

    The token is sent only once the URL has answered as a Playhead dashboard, and never follows a redirect.
    """

    def __init__(self, url: str, token: str | None) -> None:
        self.url = url
        self._token = token
        self._version = importlib.metadata.version("playhead")
        self._server_version: str | None = None
        self._client = _create_client(url)

    def read(self, query: Callable[Concatenate[Database, P], T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._call(query, args, kwargs)

    def perform(self, action: Callable[Concatenate[LocalStore, P], T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._call(action, args, kwargs)

    def close(self) -> None:
        self._client.close()

    def _call(self, function: Callable[..., _Result], args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Result:
        arguments = inspect.signature(function).bind(None, *args, **kwargs).arguments
        _, *own_arguments = arguments.items()  # The server supplies the first.
        path = f"{PATH}/{PERMISSIONS[function].name.lower()}/{function.__name__}"
        headers = {"content-type": MEDIA_TYPE}
        if self._token:
            headers["authorization"] = f"Bearer {self._token}"

        try:
            if self._server_version is None:
                self._server_version = self._greet()
            body = write_message(dict(own_arguments))
            with self._client.stream("POST", path, content=body, headers=headers) as response:
                if response.status_code != HTTPStatus.OK:
                    raise self._explain_refusal(response)
                return self._read_result(response, get_type_hints(function)["return"])  # type: ignore[no-any-return]
        except httpx2.HTTPError as error:
            raise self._explain_failure(error) from None

    def _greet(self) -> str:
        """Return the server's version. This request has no token, because the URL may be someone else's."""
        with self._client.stream("GET", PATH, timeout=_GREETING_TIMEOUT_SECONDS) as response:
            error = _read_error(response)
            if version := response.headers.get(VERSION_HEADER):
                return self._clean(version[:40])
            if error.keys() == {"message"} and "content-security-policy" in response.headers:
                raise PlayheadError(
                    f"the Playhead at {self.url} is too old for commands from other machines. Upgrade it to "
                    f"{self._version} or later."
                )
            if error and response.headers.get("x-should-retry") == "false":
                raise PlayheadError(
                    f"{self.url} is Playhead's proxy, which agents call. Set PLAYHEAD_SERVER to the dashboard's URL, "
                    "whose port is 7411 by default."
                )
            raise self._explain_stranger(response)

    def _read_result(self, response: httpx2.Response, kind: type[_Result]) -> _Result:
        if VERSION_HEADER not in response.headers:
            raise self._explain_stranger(response)
        try:
            message = ReceivedBody(response.iter_bytes())
            return message.convert(message.value, kind)
        except ValueError as error:
            problem = f"the answer from {self.url} cannot be read: {self._clean(str(error))}."
            raise PlayheadError(f"{problem} {self._advise_on_versions()}") from None

    def _explain_refusal(self, response: httpx2.Response) -> PlayheadError:
        message = _read_error(response).get("message")
        if VERSION_HEADER not in response.headers:
            return self._explain_stranger(response)
        if not isinstance(message, str):
            return PlayheadError(f"{self.url} failed with status {response.status_code}. Look at the server's log.")

        message = self._clean(message)
        match response.status_code:
            case HTTPStatus.UNAUTHORIZED if self._token:
                return PlayheadError(
                    f"{self.url} does not accept PLAYHEAD_TOKEN. It may be mistyped or revoked. Ask an admin for a key."
                )
            case HTTPStatus.UNAUTHORIZED:
                return PlayheadError(f"{self.url} needs a key. Ask an admin for one, and put it in PLAYHEAD_TOKEN.")
            case HTTPStatus.NOT_FOUND:
                return NotFoundError(message)
            case HTTPStatus.UNPROCESSABLE_ENTITY:
                return PlayheadError(f"{message} {self._advise_on_versions()}")
            case HTTPStatus.SERVICE_UNAVAILABLE:
                return StoreError(message)
        return PlayheadError(message)

    def _explain_stranger(self, response: httpx2.Response) -> PlayheadError:
        """Describe an answer that did not come from a Playhead dashboard."""
        status = response.status_code
        let_through = f"If a sign-on proxy is in front of Playhead, have it let {PATH} through, which needs a key."
        if response.has_redirect_location:
            target = response.url.join(response.headers["location"])
            origin = self._clean(f"{target.scheme}://{target.netloc.decode()}")
            problem = f"{self.url} redirects to {origin}, and Playhead never sends your token after a redirect."
            if target.path == response.url.path:
                return PlayheadError(f"{problem} If that is your server, set PLAYHEAD_SERVER to it.")
            return PlayheadError(f"{problem} {let_through}")
        if status == HTTPStatus.REQUEST_ENTITY_TOO_LARGE:
            return PlayheadError(f"a reverse proxy at {self.url} refused the upload as too large. Raise its limit.")
        if response.is_server_error:
            return PlayheadError(
                f"a reverse proxy at {self.url} answered with status {status}. Check that `playhead serve` is running "
                "behind it, and that it waits long enough."
            )
        return PlayheadError(
            f"{self.url} answered with status {status}, but not as a Playhead dashboard. Check PLAYHEAD_SERVER. "
            + let_through
        )

    def _explain_failure(self, error: httpx2.HTTPError) -> PlayheadError:
        """Describe a request that got no whole answer."""
        reason = self._clean(str(error)).rstrip(".") or "it timed out"
        tls_error = _find_tls_error(error)
        if isinstance(tls_error, ssl.SSLCertVerificationError):
            return PlayheadError(
                f"the certificate of {self.url} is not trusted: {reason}. Check the host's name. If your team has its "
                "own authority, set SSL_CERT_FILE to that authority's certificate."
            )
        if tls_error and self._server_version is None:
            return PlayheadError(
                f"cannot start TLS with {self.url}: {reason}. Playhead's own port speaks plain http://, so https:// "
                "needs a reverse proxy."
            )
        if self._server_version is None:
            return PlayheadError(
                f"cannot reach {self.url}: {reason}. Check PLAYHEAD_SERVER, or unset it to use this machine's runs."
            )
        return PlayheadError(
            f"the connection to {self.url} was lost: {reason}. A change may still have been made. Try again."
        )

    def _advise_on_versions(self) -> str:
        return f"The server has Playhead {self._server_version}, and this is {self._version}. Use the same on both."

    def _clean(self, text: str) -> str:
        """Remove the token from a text that came over the network."""
        if self._token:
            return text.replace(self._token, "[PLAYHEAD_TOKEN]")
        return text


def _create_client(url: str) -> httpx2.Client:
    parts = urlsplit(url)
    verify = parts.scheme == "https"  # Loading certificates takes time, which plain HTTP can save.
    try:
        transport = None
        if is_loopback(parts.netloc):  # With a transport of its own, a client ignores HTTP_PROXY.
            transport = httpx2.HTTPTransport(verify=verify)
        return httpx2.Client(base_url=url, timeout=_TIMEOUT, verify=verify, transport=transport)
    except (OSError, ValueError, ImportError, httpx2.InvalidURL) as error:
        raise PlayheadError(
            f"cannot prepare a connection to {url} ({type(error).__name__}). Check PLAYHEAD_SERVER, SSL_CERT_FILE and "
            "variables such as HTTPS_PROXY."
        ) from None


def _read_error(response: httpx2.Response) -> dict[str, Any]:
    """Return the `error` object of a response's body, or an empty one. A long body is not read to its end."""
    body = b""
    for chunk in response.iter_bytes():
        body += chunk
        if len(body) > _MAX_ERROR_BYTES:
            return {}
    return as_dict(as_dict(jsontext.loads_or_none(body)).get("error"))


def _find_tls_error(error: BaseException | None) -> ssl.SSLError | None:
    while error and not isinstance(error, ssl.SSLError):
        error = error.__cause__ or error.__context__
    return error if isinstance(error, ssl.SSLError) else None
