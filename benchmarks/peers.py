"""The proxies that Playhead is measured beside. Neither records anything."""

import json
import os
import shutil
import subprocess
import sys

from benchmarks.conversations import MODEL
from benchmarks.lab import CHECKOUT, KEY, Lab, Relay, free_port

LITELLM = "1.108.22"
_VENV = CHECKOUT / f".venv-litellm-{LITELLM}"
_NGINX = """
daemon off; master_process off; pid nginx.pid; error_log stderr;
events {}
http {
    access_log off;
    client_body_temp_path nginx; proxy_temp_path nginx;
    fastcgi_temp_path nginx; uwsgi_temp_path nginx; scgi_temp_path nginx;
    client_max_body_size 64m; client_body_buffer_size 1m; keepalive_requests 1000000; keepalive_timeout 600;
    upstream provider { server 127.0.0.1:%d; keepalive 64; }
    server {
        listen 127.0.0.1:%d;
        proxy_http_version 1.1; proxy_set_header Connection ""; proxy_buffering off;
        location / { proxy_pass http://provider; }
    }
}
"""


def nginx(lab: Lab) -> Relay | None:
    if not (program := shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin")):
        print("nginx is left out. On Debian, `apt-get install nginx-light` installs it.", file=sys.stderr)
        return None
    port, settings = free_port(), lab.folder / "nginx.conf"
    settings.write_text(_NGINX % (lab.provider_port, port))
    return lab.start("nginx", [program, "-p", str(lab.folder), "-c", str(settings), "-e", "stderr"], port)


def litellm(lab: Lab) -> Relay:
    if not (installed := _VENV / ".installed").exists():
        print(f"Installing LiteLLM {LITELLM} into {_VENV.name}.", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", _VENV], check=True)
        subprocess.run([_VENV / "bin/pip", "install", "--quiet", f"litellm[proxy]=={LITELLM}"], check=True)
        installed.touch()
    port, settings = free_port(), lab.folder / "litellm.yaml"
    model = {"model": f"openai/{MODEL}", "api_base": lab.provider, "api_key": KEY}
    settings.write_text(json.dumps({"model_list": [{"model_name": MODEL, "litellm_params": model}]}))
    command = [str(_VENV / "bin/litellm"), f"--config={settings}", "--host=127.0.0.1", f"--port={port}"]
    offline = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_TELEMETRY_DISABLED": "true", "LITELLM_LOG": "ERROR"}
    return lab.start("LiteLLM", command, port, offline | {"LITELLM_MASTER_KEY": KEY})
