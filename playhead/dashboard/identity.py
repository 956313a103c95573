"""Finds out who sent a request to the dashboard.

The first of these that a request has decides:

1. an identity from the trusted reverse proxy, if the server has single sign-on;
2. a key or the server's token, as a bearer token;
3. a login cookie;
4. on a server with neither a token nor sign-on: the OS user who started it, or with --no-auth anyone.
"""

from fastapi import HTTPException, Request
from starlette.concurrency import run_in_threadpool

from playhead.dashboard import sign_on
from playhead.dashboard.logins import Login, Logouts, read_login
from playhead.dashboard.permissions import Credential, Identity
from playhead.proxy.access import HOW_TO_SHARE, TOO_MANY_GUESSES, Access, TokenChecker, TooManyGuessesError, is_loopback
from playhead.proxy.asgi import PEER
from playhead.proxy.keys import UNKNOWN_KEY, KeyRing
from playhead.recorder.service import RecorderService
from playhead.schemas.callers import OWNER
from playhead.schemas.exchange import now
from playhead.schemas.keys import KEY_PREFIX, Key
from playhead.schemas.sign_on import SignOnSettings

SESSION_COOKIE = "playhead_session"
PROJECT_COOKIE = "playhead_project"

_ANOTHER_USER = f"this Playhead shows its runs only to the user who started it. {HOW_TO_SHARE}"


class Authenticator:
    """Checks the credentials of requests."""

    def __init__(self, access: Access, recorder: RecorderService) -> None:
        self.access = access
        self.tokens = TokenChecker(access)
        self.logouts = Logouts(recorder)
        self._recorder = recorder
        self._keys = KeyRing(recorder.home)

    async def identify(self, request: Request) -> Identity | None:
        """Return who sent a request, or None if they have yet to log in. Raises `HTTPException` to refuse them."""
        settings = self._recorder.config.sign_on
        if settings and (identity := self._identify_by_sign_on(request, settings)):
            return identity
        if identity := await self._identify_by_bearer(request):
            return identity
        if self.access.token or settings:
            return await self._identify_by_login(request)

        # Prometheus runs as another OS user, and the metrics hold no prompts.
        if self.access.is_open or request.scope["path"] == "/metrics" or await request.scope[PEER].is_owner():
            return Identity(OWNER, Credential.NONE)
        raise HTTPException(403, _ANOTHER_USER)

    def find_key(self, secret: str) -> Key | None:
        """Return the key with this secret, or None if it is unknown or revoked."""
        self._keys.refresh()
        return self._keys.find(secret)

    def read_login(self, request: Request) -> Login | None:
        """Return the login in a request's cookie, if this server signed it and it has not expired."""
        if not self.access.token:
            return None
        return read_login(request.cookies.get(SESSION_COOKIE, ""), self.access.token, now())

    def _identify_by_sign_on(self, request: Request, settings: SignOnSettings) -> Identity | None:
        peer = request.client.host if request.client else ""
        has_identity = any(name.strip() for name in request.headers.getlist(settings.user_header))
        if not (has_identity and sign_on.is_trusted_proxy(settings, peer)):
            return None
        # A browser on this machine is a trusted peer too, and a page that rebinds its DNS name can set any header.
        if is_loopback(peer) and (problem := Access(hosts=self.access.hosts).host_problem(request.headers.get("host"))):
            raise HTTPException(403, problem)

        callers = sign_on.read_callers(settings, request.headers)
        chosen_project = request.cookies.get(PROJECT_COOKIE) or None
        caller = next((caller for caller in callers if caller.project == chosen_project), callers[0])
        return Identity(caller, Credential.SIGN_ON, tuple(callers))

    async def _identify_by_bearer(self, request: Request) -> Identity | None:
        scheme, _, secret = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer":
            return None
        if secret.strip().startswith(KEY_PREFIX):
            if key := self.find_key(secret.strip()):
                return Identity(key.caller, Credential.BEARER)
            raise HTTPException(401, UNKNOWN_KEY)

        try:
            if self.access.token and await self.tokens.accepts(secret.encode("latin-1"), request.scope):
                return Identity(OWNER, Credential.BEARER)
        except TooManyGuessesError:
            raise HTTPException(429, TOO_MANY_GUESSES) from None
        return None

    async def _identify_by_login(self, request: Request) -> Identity | None:
        login = self.read_login(request)
        if login is None or await run_in_threadpool(self.logouts.has, login.id):
            return None
        if login.key_id is None:
            return Identity(OWNER, Credential.LOGIN)
        self._keys.refresh()
        if key := self._keys.find_by_id(login.key_id):
            return Identity(key.caller, Credential.LOGIN)
        return None
