"""A server that a team shares, and requests to it as one of the team."""

import contextlib
from urllib.parse import urlencode

from playhead.config.home import Home
from playhead.recorder.keys import KeyManager
from playhead.schemas.callers import OWNER
from playhead.schemas.keys import NewKey
from playhead.schemas.settings import Config
from support.http import fetch
from support.provider import question
from support.site import site_in

TOKEN = "5d0b7e1c9a3f4286b7c15d0b7e1c9a3f"
OWN_PAGE = {"sec-fetch-site": "same-origin"}


class Member:
    """Sends requests to the dashboard with the same headers."""

    def __init__(self, site, headers):
        self.site, self.headers = site, headers

    def request(self, method, path, body=None, headers=None):
        return fetch(self.site.serve.dashboard_port, method, path, body, self.headers | (headers or {}))

    def get(self, path):
        return self.request("GET", path)

    def post(self, path, body):
        return self.request("POST", path, body)

    def submit(self, path, **form):
        return self.request("POST", path, urlencode(form).encode(), OWN_PAGE)


class KeyHolder(Member):
    """Has a key or the token."""

    def __init__(self, site, secret):
        super().__init__(site, {"authorization": f"Bearer {secret}"})
        self.secret = secret

    def report(self, path, body, headers=None):
        """Post to the proxy's port."""
        return self.site.serve.post(path, body, {"x-playhead-token": self.secret} | (headers or {}))

    def chat(self, label, text="Where is my parcel?"):
        reply = self.report(f"/r/{label}/openai/chat/completions", question(text))
        assert reply.status == 200, reply.text
        return reply.step

    def log_in(self):
        response = Member(self.site, {}).submit("/login", token=self.secret)
        assert response.status == 303, response.text
        return Member(self.site, {"cookie": response.headers["set-cookie"].partition(";")[0]})


def manage_keys(site):
    return KeyManager(Home(site.workspace.home), Config(), OWNER)


def add_key(site, name, role, project="shop"):
    return KeyHolder(site, manage_keys(site).create(NewKey(name=name, role=role, project=project)).key)


@contextlib.contextmanager
def team_site(folder, settings=""):
    """A site with an `owner`, and a `sender`, a `viewer` and an `admin` of the project shop."""
    with site_in(folder, settings, PLAYHEAD_TOKEN=TOKEN) as site:
        site.serve.settle()
        site.owner = KeyHolder(site, TOKEN)
        site.sender = add_key(site, "bot", "send")
        site.viewer = add_key(site, "shop-viewer", "view")
        site.admin = add_key(site, "shop-admin", "admin")
        yield site
