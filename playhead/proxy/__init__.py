"""The relay, and a private one around a command. It knows nothing of the store."""
