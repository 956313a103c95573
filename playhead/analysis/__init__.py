"""Derives steps, runs and findings from recorded exchanges and events. Nothing here uses a socket, file or clock.

Analysis has two stages, and neither looks back over a run, so the cost of a step does not grow with the run's length.

1. `reading` turns one exchange into a step and a few facts, and asks `linking` for the step's run and parent. The step
   and its facts are stored together as a *reading*.
2. `findings` takes a run's steps, facts and events in the order in which they happened, and derives the run's findings
   and summary. It needs no request bodies, so a run can be analyzed again cheaply.

`runs` puts the results of both stages together, and `transcript` and `outline` prepare a run for display.
"""
