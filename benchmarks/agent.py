"""An agent that sends each line of a file as a request, and does almost no work of its own."""

import http.client
import os
import sys
from pathlib import Path
from urllib.parse import urlsplit

url = urlsplit(os.environ["OPENAI_BASE_URL"])
connection = http.client.HTTPConnection(url.netloc)
for request in Path(sys.argv[1]).read_bytes().splitlines():
    connection.request("POST", f"{url.path}/chat/completions", request, {"content-type": "application/json"})
    connection.getresponse().read()
