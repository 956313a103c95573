"""Converts a hooked function's arguments, results and exceptions to JSON and back.

A value becomes plain JSON, together with a *recipe* that says which parts had which Python type. Only the JSON is shown
to people, used for matching, and seen by other languages. A value that is JSON already has no recipe.
"""
