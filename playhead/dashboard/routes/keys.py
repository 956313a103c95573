"""The routes with which admins list, create and revoke keys. Each has a form too."""

from http import HTTPStatus
from typing import Annotated

import msgspec
from fastapi import HTTPException, Path, Query, Request, Response

from playhead.dashboard.routing import AppServices, FormFields, PostedBody, RouteRegistry
from playhead.dashboard.services import Services
from playhead.dashboard.templating import render_page
from playhead.recorder.keys import KeyManager, OtherProjectError
from playhead.schemas.callers import Permission
from playhead.schemas.errors import PlayheadError
from playhead.schemas.events import parse_posted_body
from playhead.schemas.keys import ChangedKey, CreatedKey, KeyList, NewKey

routes = RouteRegistry("Keys")


@routes.page("/keys", "keys.html", stable=True, needs=Permission.MANAGE)
def keys(services: AppServices) -> KeyList:
    """List the keys of the projects that you can reach, oldest first."""
    return _open_keys(services).summarize()


@routes.post("/api/keys", takes=NewKey)
def create_key(services: AppServices, body: PostedBody) -> CreatedKey:
    """Create a key.

    Only this response has its secret. An admin of one project can create keys only for that project.
    """
    try:
        return _open_keys(services).create(parse_posted_body(body, NewKey))
    except OtherProjectError as error:
        raise HTTPException(HTTPStatus.FORBIDDEN, str(error)) from None


@routes.post("/api/keys/{name}/revoke", takes=None, status=200)
def revoke_key(
    services: AppServices,
    name: Annotated[str, Path(description="The key's name.")],
    project: Annotated[str, Query(description="The key's project, if several have a key of that name.")] = "",
) -> ChangedKey:
    """Revoke a key for good. Every instance refuses it within seconds."""
    return _open_keys(services).revoke(name, project or None)


@routes.unlisted("POST", "/keys")
def submit_new_key(request: Request, services: AppServices, form: FormFields) -> Response:
    """Create a key, and show its secret. If that fails, show the form again with the reason."""
    manager = _open_keys(services)
    try:
        created = manager.create(msgspec.convert(form, NewKey, strict=False))
    except (PlayheadError, msgspec.ValidationError) as error:
        status = HTTPStatus.FORBIDDEN if isinstance(error, OtherProjectError) else HTTPStatus.BAD_REQUEST
        return render_page(request, "keys.html", status=status, view=manager.summarize(), form=form, problem=str(error))
    return render_page(request, "keys.html", view=manager.summarize(), created=created)


@routes.unlisted("POST", "/keys/revoke")
def submit_revocation(request: Request, services: AppServices, form: FormFields) -> Response:
    """Revoke a key, and show the list."""
    manager = _open_keys(services)
    revoked = manager.revoke(form.get("name", ""), form.get("project"))
    return render_page(request, "keys.html", view=manager.summarize(), revoked=revoked)


def _open_keys(services: Services) -> KeyManager:
    return KeyManager(services.recorder.home, services.recorder.config, services.caller)
