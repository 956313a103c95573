"""The paid evidence of `playhead why`: a judge's suspects, a proof by replay, and the trial of a fix.

Nothing here reads the store. Callers pass recordings.
"""
