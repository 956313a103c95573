"""Reads the calls of shell tools: which command ran, and how it ended."""
