"""Exits with 0 if the proxy and the dashboard both respond. A 503 passes, as a restart would not mend the store."""

import http.client
import sys

for port, path in ((7410, "/_playhead/healthz"), (7411, "/healthz")):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=4)
    try:
        connection.request("GET", path)
        status = connection.getresponse().status
    except (OSError, http.client.HTTPException) as error:
        sys.exit(f"port {port}: {error}")
    if status not in (200, 503):
        sys.exit(f"port {port} answered {status}")
