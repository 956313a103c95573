"""Experiments on a tiny agent, whose task says what it is to do."""

import json
import sys

from playhead.evals.experiments.experiment import Experiment
from playhead.evals.experiments.progress import ExperimentProgress, lock_experiment
from playhead.evals.experiments.runner import ExperimentOptions, ExperimentRunner
from playhead.replay.options import ReplayContext
from support.http import JSON
from support.processes import KEY
from support.provider import completion

PYTHON = [sys.executable, "-I", "-S"]
PRICES = 'prices."*" = { input = 1000.0, output = 0.0 }\n'  # ten cents a call
AGENT = """
import json, os, socket, sys, time
task, variant = json.loads(os.environ["PLAYHEAD_TASK"]), os.environ["PLAYHEAD_VARIANT"]

def ask(text, module="main"):
    host, _, path = os.environ["OPENAI_BASE_URL"][7:].partition("/")
    body = json.dumps({"model": "m", "messages": [{"role": "user", "content": text}]})
    with socket.create_connection(host.split(":")) as line:
        line.sendall(
            f"POST /{path}/chat/completions HTTP/1.0\\r\\nhost: {host}\\r\\nx-playhead-module: {module}\\r\\n"
            f"content-length: {len(body)}\\r\\n\\r\\n{body}".encode()
        )
        reply = line.makefile().read()
    return json.loads(reply[reply.index("{") : reply.rindex("}") + 1])["choices"][0]["message"]["content"]

if os.environ.get("PLANNER") != "0":
    ask("plan " + sys.argv[1], "planner")
answer = ask(sys.argv[1])
exec(task.get("then") or "")
print(answer)
"""
ABLATION = '[variants.full]\n[variants.no-planner]\nenv = { PLANNER = "0" }\n'


def echo(request):
    return 200, JSON, completion(request.json["messages"][-1]["content"], model=request.json["model"])


class Lab:
    """A folder with an agent, an experiment on it, and a provider that echoes each request."""

    def __init__(self, workspace, upstream):
        self.workspace = workspace
        self.folder = workspace.folder
        self.provider = upstream(echo)
        self.env = {"OPENAI_BASE_URL": f"{self.provider.url}/v1", "OPENAI_API_KEY": KEY}
        self.write("agent.py", AGENT)

    def write(self, name, text):
        (self.folder / name).write_text(text, "utf-8")

    def set_up(self, tasks, settings="", variants=ABLATION, check=None):
        """`tasks` is a number of tasks that succeed, or their rows."""
        rows = [{} for _ in range(tasks)] if isinstance(tasks, int) else tasks
        rows = [{"input": f"task {n}", "expected": f"task {n}"} | row for n, row in enumerate(rows, 1)]
        self.write("tasks.jsonl", "\n".join(json.dumps(row) for row in rows))
        if check:
            self.write("check.py", f"import json, os, sys\ntask = json.loads(os.environ['PLAYHEAD_TASK'])\n{check}")
            settings += f"\ncheck = {json.dumps([*PYTHON, 'check.py'])}"
        command = json.dumps([*PYTHON, "agent.py", "{input}"])
        self.write("x.toml", f'command = {command}\ntasks = "tasks.jsonl"\n{settings}\n{variants}')

    def experiment(self):
        return Experiment(self.folder / "x.toml", ReplayContext(self.workspace.env | self.env))

    def run(self, fresh=False, jobs=4, **options):
        """Run the experiment in this process."""
        with lock_experiment(experiment := self.experiment()):
            self.runner = ExperimentRunner(
                experiment, ExperimentProgress(experiment, fresh), ExperimentOptions(jobs=jobs, **options)
            )
            return self.runner.run(lambda done: None)

    def cli(self, *options, exits=0):
        done = self.workspace.cli("experiment", "x.toml", "--report", "report.json", *options, exits=exits, **self.env)
        done.report = json.loads(path.read_text("utf-8")) if (path := self.folder / "report.json").exists() else None
        return done

    def asked(self):
        return [seen.json["messages"][-1]["content"] for seen in self.provider.seen]


def warning_kinds(report):
    """The kind and subject of each warning, without those that every tiny experiment gets."""
    warnings = [warning for warning in report.warnings if warning.kind not in ("few_tasks", "unknown_usage")]
    return [(warning.kind, warning.variant or warning.tier) for warning in warnings]
