"""The name of a model API."""

Api = str
"""A name such as `openai-chat`. The names are those in `wire.providers.registry.PROVIDERS`, so that adding an API needs
no change here. `config.validate` refuses settings that use any other."""
