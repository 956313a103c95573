"""Runs many replays or trials and scores them: comparisons, suites and experiments."""
