"""The entry point of the child process of `playhead serve`, which runs the recorder and the dashboard.

The recorder and the dashboard run in a separate process, so that queries and parsing never delay the proxy. The process
ignores stop signals, and runs until its standard input closes. It therefore ends after the proxy, and can still store
the proxy's last calls. It never outlives the proxy for long, however the proxy ends.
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
