"""Starts nginx and LiteLLM, with which Playhead is compared. Neither records anything."""

import json
import os
import shutil
import subprocess
import sys

from benchmarks.conversations import MODEL
from benchmarks.environment import CHECKOUT, KEY, Environment, Relay, free_port

_LITELLM_VERSION = "1.108.22"
_LITELLM_VENV = CHECKOUT / f".venv-litellm-{_LITELLM_VERSION}"
_NGINX_SETTINGS = """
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


def start_nginx(environment: Environment) -> Relay | None:
    """Start nginx, or return None if it is not installed."""
    program = shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin")
    if not program:
        print("Skipping nginx. On Debian, `apt-get install nginx-light` installs it.", file=sys.stderr)
        return None
    port = free_port()
    settings = environment.folder / "nginx.conf"
    settings.write_text(_NGINX_SETTINGS % (environment.provider_port, port))
    command = [program, "-p", str(environment.folder), "-c", str(settings), "-e", "stderr"]
    return environment.start("nginx", command, port)


def start_litellm(environment: Environment) -> Relay:
    """Start LiteLLM, after installing it if this is the first time."""
    _install_litellm()
    port = free_port()
    settings = environment.folder / "litellm.yaml"
    model = {"model": f"openai/{MODEL}", "api_base": environment.provider_url, "api_key": KEY}
    settings.write_text(json.dumps({"model_list": [{"model_name": MODEL, "litellm_params": model}]}))
    command = [str(_LITELLM_VENV / "bin/litellm"), f"--config={settings}", "--host=127.0.0.1", f"--port={port}"]
    offline = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_TELEMETRY_DISABLED": "true", "LITELLM_LOG": "ERROR"}
    return environment.start("LiteLLM", command, port, offline | {"LITELLM_MASTER_KEY": KEY})


def _install_litellm() -> None:
    marker = _LITELLM_VENV / ".installed"
    if marker.exists():
        return
    print(f"Installing LiteLLM {_LITELLM_VERSION} into {_LITELLM_VENV.name}.", file=sys.stderr)
    subprocess.run([sys.executable, "-m", "venv", _LITELLM_VENV], check=True)
    subprocess.run([_LITELLM_VENV / "bin/pip", "install", "--quiet", f"litellm[proxy]=={_LITELLM_VERSION}"], check=True)
    marker.touch()
