"""Turns one exchange into a step, with the facts and findings that it shows by itself. Start reading at `steps`."""
