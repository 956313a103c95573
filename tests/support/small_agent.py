"""An agent with no SDK, which starts fast. Each argument is one question; it prints each answer or status."""

import json
import os
import sys
import urllib.error
import urllib.request

for text in sys.argv[1:]:
    body = json.dumps({"model": "gpt-4o-mini", "messages": [{"role": "user", "content": text}]}).encode()
    headers = {"authorization": f"Bearer {os.environ['OPENAI_API_KEY']}", "content-type": "application/json"}
    request = urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, headers)
    try:
        print(json.load(urllib.request.urlopen(request))["choices"][0]["message"]["content"])
    except urllib.error.HTTPError as error:
        print(error.code)
sys.exit(int(os.environ.get("EXIT", 0)))
