"""Turns reports into text for a terminal, Markdown or JUnit."""
