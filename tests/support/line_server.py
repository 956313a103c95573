"""An MCP server over stdio with no SDK, which starts at once and misbehaves on request. Each call has a thread."""

import json
import os
import signal
import sys
import threading

OUT = threading.Lock()
RELEASED = threading.Event()


def write(**message):
    with OUT:
        print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def call(id, params):
    name = params["name"]
    arguments = params.get("arguments", {})
    if (token := params.get("_meta", {}).get("progressToken")) is not None:
        write(method="notifications/progress", params={"progressToken": token, "progress": 1})
    if name == "die":
        os._exit(7)
    if name == "slow":
        RELEASED.wait()
    if name == "fail":
        return write(id=id, error={"code": -32000, "message": "backend down", "data": {"try": "later"}})
    said = os.environ[arguments["name"]] if name == "getenv" else arguments.get("text", name)
    write(id=id, result={"content": [{"type": "text", "text": said}], "_meta": {"by": "line"}})
    if name == "release":
        RELEASED.set()
    if name == "unlock":
        write(method="notifications/tools/list_changed")
    return None


signal.signal(signal.SIGUSR1, lambda *_: os._exit(41))
print("the server is up", file=sys.stderr, flush=True)
for line in sys.stdin:
    message = json.loads(line)
    if message.get("method") == "tools/call":
        threading.Thread(target=call, args=(message["id"], message["params"]), daemon=True).start()
    elif "id" in message:
        write(id=message["id"], result={"tools": []})
sys.exit(3)
