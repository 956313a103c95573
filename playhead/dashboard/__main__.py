"""The second process of `serve`: the recorder and the dashboard.

It lives as long as its standard input is open. So it ends after the proxy, whose last calls it stores, and never
outlives it, however the proxy ends.
"""

import gc
import os
import signal

# Ctrl-C and a supervisor's stop reach the whole process group. This comes before the imports, which take a second.
for _name in ("SIGINT", "SIGTERM", "SIGHUP"):
    if hasattr(signal, _name):
        signal.signal(signal.Signals[_name], signal.SIG_IGN)

from playhead.dashboard.process import main  # noqa: E402

# What the recorder remembers lives long and has few cycles, so looking for them at the default pace is wasted.
gc.freeze()
gc.set_threshold(50_000)
main()
os._exit(0)  # all is closed, and a page's thread may still be waiting for a store that does not answer
