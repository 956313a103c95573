"""Decides which model a route sends a call to. Nothing here does I/O."""
