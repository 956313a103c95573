"""Turns values into what templates draw: markup, charts and bars."""
