"""Answering an agent from a recording, and judging what it asked."""
