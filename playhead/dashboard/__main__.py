"""The entry point of the child process of `playhead serve`, which runs the recorder and the dashboard.

They have a process of their own so that no query and no parsing ever delays the proxy. The process ignores stop
signals, and runs until its standard input closes. So it ends after the proxy, whose last calls it still stores, but
never outlives it for long, however the proxy ends.
"""

import gc
import os
import signal

# Ctrl-C and a supervisor's stop reach the whole process group. Ignore them before the imports, which take a second.
signal.signal(signal.SIGINT, signal.SIG_IGN)
signal.signal(signal.SIGTERM, signal.SIG_IGN)
if hasattr(signal, "SIGHUP"):
    signal.signal(signal.SIGHUP, signal.SIG_IGN)

from playhead.dashboard.process import main  # noqa: E402

# The recorder's caches live long and have few cycles, so collecting garbage at the default rate would be wasted.
gc.freeze()
gc.set_threshold(50_000)
main()
# Everything is closed. A normal exit would wait for any page's thread that is stuck on an unresponsive store.
os._exit(0)
