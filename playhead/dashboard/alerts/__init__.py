"""Alerts, which the dashboard's process evaluates beside the recorder.

`measures` reads a metric from the store, and `decisions` says whether that changes the alert. `watch` joins the two for
one alert, and records and queues its notices. `monitor` runs all the watches.
"""
