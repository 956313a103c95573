"""A small language for acting out an agent's traffic, with no server and on a clock of its own.

story = Story()
talk = story.talk("Book a room", tools=["book"])
talk.uses("book", "Error: full", city="Rome")  # the model calls the tool, and the tool returns this
talk.says("Sorry")
assert story.found() == [("tool_error", False)]
"""

import json
from datetime import timedelta

from msgspec.structs import replace

from playhead.analysis.findings.analyzer import RunAnalyzer
from playhead.analysis.reading.steps import StepReader
from playhead.analysis.runs import LongResults, assemble_run
from playhead.formats.pieces import split_body
from playhead.schemas.events import Checked, Exited, Scored, Started
from playhead.schemas.exchange import Fault, Labels, new_id
from playhead.schemas.settings import Config
from support.builders import START, exchange, recording_of
from support.provider import call, completion

CITY = {"type": "object", "properties": {"city": {"type": "string"}}}
BOOKING = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "nights": {"$ref": "#/$defs/count"}},
    "required": ["city"],
    "$defs": {"count": {"type": "integer", "minimum": 1}},
}
WEATHER = [("get_weather", {"city": "Paris"}), ("get_weather", {"city": "Rome"})]
BOOK = [("book_hotel", {"city": "Rome"})]


def tool(name, parameters=CITY, description=""):
    """A tool's definition for Chat Completions."""
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


class Story:
    """Collects exchanges and events, and analyzes them.

    Every call gets `label` as its run label. With None, the linker must find the runs. `settings` go to `Config`.
    """

    def __init__(self, label="trip", **settings):
        self.label = label
        self.config = Config(**settings)
        self.exchanges = []
        self.events = []
        self.clock = START

    def tick(self, seconds=1):
        self.clock += timedelta(seconds=seconds)
        return self.clock

    # Calls

    def talk(self, task="Book a trip", system=None, tools=(), **options):
        """Begin a conversation. `options` go to `send` with each of its requests."""
        return Talk(self, task, system, tools, options)

    def send(self, body, reply, module=None, headers=(), seconds=0.1, wait=1, **more):
        """Add a call that begins `wait` seconds after the last one began and takes `seconds`. Return its id."""
        more |= {"started_at": self.tick(wait), "labels": Labels(self.label, module)}
        sent = exchange(body, reply, **more)
        request = replace(sent.request, headers=tuple(dict(headers).items()))
        self.exchanges.append(replace(sent, request=request, latency_ms=seconds * 1000))
        return sent.id

    def http(self, path, reply, body=b"", method="GET", upstream="trip", **more):
        """Add a plain HTTP call."""
        self.send(body, reply, path=path, **more)
        sent = self.exchanges.pop()
        self.exchanges.append(replace(sent, upstream=upstream, request=replace(sent.request, method=method)))

    def rpc(self, method, params, status=200, seconds=0.1, **outcome):
        """Add a JSON-RPC call. `outcome` is its `result` or its `error`."""
        head = {"jsonrpc": "2.0", "id": len(self.exchanges)}
        body = head | {"method": method, "params": params}
        self.http("", head | outcome, body, "POST", status=status, seconds=seconds)

    def mcp(self, name, arguments, text, is_error=False, **more):
        """Add an MCP tool call that returns `text`."""
        result = {"content": [{"type": "text", "text": text}], "isError": is_error}
        self.rpc("tools/call", {"name": name, "arguments": arguments}, result=result, **more)

    def hooked(self, name, arguments, result=None, error=None, **more):
        """Add a call of a hooked function."""
        if "fault" in more:
            reply = b""
        elif error:
            reply = {"error": {"type": "ValueError", "message": error}}
        else:
            reply = {"result": result}
        self.http("", reply, {"name": name, "arguments": arguments}, "HOOK", "_playhead", **more)

    # Events

    def note(self, data):
        self.events.append(data.as_event(self.label, self.tick(), new_id()))

    def check(self, name, ok, evidence=""):
        self.note(Checked(name, ok, evidence))

    def score(self, ok, **more):
        self.note(Scored(ok, **more))

    def exits(self, code, stderr=""):
        """Make the story the run of a command, which now exits."""
        self.events.append(Started(["agent"]).as_event(self.label, START))
        self.note(Exited(code, stderr))

    # Results

    def recording(self):
        recording = recording_of(*self.exchanges, events=self.events)
        recording.run = self.label or ""
        return recording

    def states(self):
        """Yield the time and the reading of each step when it begins and when it ends, as a recorder meets them."""
        calls = {sent.id: (sent, split_body(sent.request.body)) for sent in self.exchanges}
        reader = StepReader(self.config, lambda run, step: calls[step])
        moments = [(sent.started_at + timedelta(milliseconds=sent.latency_ms), True, sent) for sent in self.exchanges]
        moments += [(sent.started_at, False, sent) for sent in self.exchanges]
        requests = {}
        for time, has_ended, sent in sorted(moments, key=lambda moment: moment[:2]):
            if not has_ended:
                requests[sent.id], _ = reader.open(*calls[sent.id])
                sent = replace(sent, response=None, fault=None, latency_ms=None)
            reading, _ = reader.read(requests[sent.id], sent)
            yield time, reading

    def runs(self, minutes=60):
        """The runs as they stand `minutes` after the story's end. Each is checked against a step-by-step analysis."""
        now = self.clock + timedelta(minutes=minutes)
        long_results = LongResults(recording_of(*self.exchanges).pieces())
        states_by_run = {}
        for time, reading in self.states():
            states_by_run.setdefault(reading.step.run, []).append((time, reading))
        runs = []
        for run_id, states in states_by_run.items():
            final_readings = {reading.step.id: reading for _, reading in states}
            run = assemble_run(run_id, list(final_readings.values()), self.events, long_results, now)
            step_ids = {step.id for step in run.steps}
            assert run.step_count == len(step_ids)
            assert {finding.step for finding in run.findings} <= {None, *step_ids}
            assert self._summarize_step_by_step(run_id, states).as_of(now) == run.summary()
            runs.append(run)
        return runs

    def _summarize_step_by_step(self, run_id, states):
        """Add one reading or event at a time and ask for the summary after each, as the recorder does."""
        updates = [(time, [reading], []) for time, reading in states]
        updates += [(event.time, [], [event]) for event in self.events]
        analyzer = RunAnalyzer(run_id)
        for _, readings, events in sorted(updates, key=lambda update: update[0]):
            analyzer.add(readings, events)
            analyzer.summary()
        return analyzer.summary()

    def run(self, minutes=60):
        """The story's only run."""
        [run] = self.runs(minutes)
        return run

    def found(self):
        """Each finding's kind, and whether the run recovered from it."""
        return [(finding.kind, finding.recovered) for finding in self.run().findings]


class Talk:
    """One conversation on Chat Completions. A method that makes a model call returns the step's id."""

    def __init__(self, story, task, system, tools, options):
        self.story = story
        self.system = system
        self.options = options
        self.tools = [tool(offered) if isinstance(offered, str) else offered for offered in tools]
        self.messages = [{"role": "user", "content": task}]
        self.body = {"model": "gpt-4o-mini"}

    def send(self, reply, usage=None, **more):
        """Send the history and get `reply`, which is not added to the history."""
        messages = list(self.messages)
        if self.system:
            messages.insert(0, {"role": "system", "content": self.system})
        body = self.body | {"messages": messages}
        if self.tools:
            body["tools"] = self.tools
        if reply and usage:
            reply = reply | {"usage": usage}
        return self.story.send(body, reply, **self.options | more)

    def says(self, text="Done.", finish="stop", **more):
        """The model answers in text."""
        reply = completion(text)
        reply["choices"][0]["finish_reason"] = finish
        return self._take_turn(reply, **more)

    def asks(self, *calls, **more):
        """The model asks for tool calls. Each is a name and its arguments, which may be raw text."""
        tool_calls = []
        for name, arguments in calls:
            tool_call = call(name, arguments)
            tool_call["function"]["arguments"] = arguments if isinstance(arguments, str) else json.dumps(arguments)
            tool_calls.append(tool_call)
        return self._take_turn(completion(calls=tool_calls), **more)

    def _take_turn(self, reply, **more):
        step = self.send(reply, **more)
        self.messages.append(reply["choices"][0]["message"])
        return step

    def gets(self, *results):
        """The tools that the model has just asked for return these results, in order."""
        for tool_call, result in zip(self.messages[-1]["tool_calls"], results, strict=False):
            self.messages.append({"role": "tool", "tool_call_id": tool_call["id"], "content": result})

    def uses(self, name, result="ok", usage=None, **arguments):
        """The model asks for one tool call, and the tool returns `result`."""
        step = self.asks((name, arguments), usage=usage)
        self.gets(result)
        return step

    def hears(self, text):
        """The user says something."""
        self.messages.append({"role": "user", "content": text})

    def fails(self, status=429, message="slow down", **more):
        """The provider answers with an error."""
        return self.send({"error": {"message": message}}, status=status, **more)

    def is_left(self, **more):
        """The client leaves before the response comes."""
        return self.send(None, fault=Fault("abandoned", "the client left"), **more)


def trip(run="trip"):
    """A recording of two calls for the weather, a booking, and the booking's result as the answer."""
    story = Story(run)
    talk = story.talk(system="You book tirps.", tools=["get_weather", "book_hotel"])
    talk.asks(*WEATHER)
    talk.gets("18C", "24C")
    talk.asks(*BOOK)
    talk.gets("booked")
    talk.says("booked")
    return story.recording()
