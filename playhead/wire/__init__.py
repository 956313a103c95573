"""Reads and writes the requests and responses of model APIs and MCP. Nothing here does I/O."""
