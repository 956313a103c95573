"""Converts a hooked function's arguments, results and exceptions to JSON and back.

A value becomes plain JSON, and beside it a recipe that says which parts had which Python type. People, matching and
other languages see only the JSON. A value that is JSON already has no recipe.
"""
