"""What handoffs and alerts share: a webhook's settings, and how far a notice has come."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

VariableName = Annotated[str, Meta(min_length=1, max_length=200)]
NoticeFields = dict[str, str | float | None]


class WebhookSettings(Struct, frozen=True):
    """Where notices are posted, and in what form."""

    webhook: str | None = None
    """The webhook's URL."""
    webhook_env: VariableName | None = None
    """An environment variable that holds the URL. It overrides `webhook`."""
    body: str | dict[str, Any] | None = None
    """What to post, as a table or as JSON text. In its strings, Playhead fills in the notice's fields, such as `{id}`,
    `{link}`, `{time}` and `{text}`, which is the whole notice on one line. A handoff also has `{run}`, `{kind}` and
    `{cause}`. An alert also has `{alert}`, `{state}`, `{project}`, `{metric}`, `{value}`, `{above}` and `{message}`.
    Markup and mentions such as `<!channel>` are neutralized. If unset, Playhead posts the fields as a JSON object."""
    secret_env: VariableName | None = None
    """An environment variable that holds a secret, as `whsec_` and at least 24 bytes in Base64. Playhead signs each
    request with it, as [Standard Webhooks](https://www.standardwebhooks.com) describes. If unset, it does not sign."""


class Delivery(Struct, frozen=True):
    """Whether a notice has reached its webhook."""

    state: Literal["waiting", "retrying", "delivered", "failed"]
    """`waiting` before the first try, and `retrying` after a try has failed. `failed` means that no more will come."""
    problem: str | None = None
    """Why the last try failed. It never quotes the URL."""

    @property
    def is_final(self) -> bool:
        return self.state in ("delivered", "failed")
