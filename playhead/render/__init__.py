"""Formats runs and reports as text: for the terminal, as Markdown and as JUnit XML."""
