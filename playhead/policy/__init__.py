"""Decides where to route a request. It does no I/O."""
