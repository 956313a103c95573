"""What stands in the place of a credential. A hook imports this, so it needs only the standard library."""

REDACTED = "[playhead:redacted]"
PLACEHOLDER_KEY = "playhead-offline-replay"  # what a replayed command gets in the place of a provider's key
