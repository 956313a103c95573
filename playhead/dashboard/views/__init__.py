"""The values that feed both a page and its JSON twin."""
