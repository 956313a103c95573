"""Agents acted out by hand, on a clock of their own, for tests of linking and findings."""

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


def tool(name, parameters=CITY, description=""):
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


class Story:
    """With `label`, all of it is one run."""

    def __init__(self, label="trip", **settings):
        self.label, self.config = label, Config(**settings)
        self.exchanges, self.events, self.clock = [], [], START

    def tick(self, seconds=1):
        self.clock += timedelta(seconds=seconds)
        return self.clock

    def send(self, body, reply, module=None, headers=(), seconds=0.1, wait=1, **more):
        more |= {"started_at": self.tick(wait), "labels": Labels(self.label, module)}
        sent = replace(exchange(body, reply, **more), latency_ms=seconds * 1000)
        self.exchanges.append(replace(sent, request=replace(sent.request, headers=tuple(dict(headers).items()))))
        return sent.id

    def http(self, path, reply, body=b"", method="GET", upstream="trip", **more):
        self.send(body, reply, path=path, **more)
        sent = self.exchanges.pop()
        self.exchanges.append(replace(sent, upstream=upstream, request=replace(sent.request, method=method)))

    def rpc(self, method, params, status=200, seconds=0.1, **outcome):
        head = {"jsonrpc": "2.0", "id": len(self.exchanges)}
        self.http(
            "", head | outcome, head | {"method": method, "params": params}, "POST", status=status, seconds=seconds
        )

    def mcp(self, name, arguments, text, is_error=False, **more):
        result = {"content": [{"type": "text", "text": text}], "isError": is_error}
        self.rpc("tools/call", {"name": name, "arguments": arguments}, result=result, **more)

    def hooked(self, name, arguments, result=None, error=None, **more):
        outcome = {"error": {"type": "ValueError", "message": error}} if error else {"result": result}
        reply = b"" if "fault" in more else outcome
        self.http("", reply, {"name": name, "arguments": arguments}, "HOOK", "_playhead", **more)

    def talk(self, task="Book a trip", system=None, tools=(), **options):
        return Talk(self, task, system, tools, options)

    def note(self, data):
        self.events.append(data.as_event(self.label, self.tick(), new_id()))

    def check(self, name, ok, evidence=""):
        self.note(Checked(name, ok, evidence))

    def score(self, ok, **more):
        self.note(Scored(ok, **more))

    def exits(self, code, stderr=""):
        self.events.append(Started(["agent"]).as_event(self.label, START))
        self.note(Exited(code, stderr))

    def recording(self):
        recording = recording_of(*self.exchanges, events=self.events)
        recording.run = self.label
        return recording

    def states(self):
        """Each step as it begins and as it ends, in the order in which a recorder meets them."""
        calls = {one.id: (one, split_body(one.request.body)) for one in self.exchanges}
        reader, openings = StepReader(self.config, lambda run, step: calls[step]), {}
        moments = [(one.started_at + timedelta(milliseconds=one.latency_ms), True, one) for one in self.exchanges]
        moments += [(one.started_at, False, one) for one in self.exchanges]
        for time, is_end, one in sorted(moments, key=lambda moment: moment[:2]):
            if not is_end:
                openings[one.id], _ = reader.open(*calls[one.id])
            state = one if is_end else replace(one, response=None, fault=None, latency_ms=None)
            yield time, reader.read(openings[one.id], state)[0]

    def runs(self, minutes=60):
        """Each is also judged one happening at a time, as the recorder would, and must come out the same."""
        states, runs = list(self.states()), []
        pieces = {
            k: v
            for one in self.exchanges
            for body in [split_body(one.request.body)]
            for k, v in zip(body.hashes, body.pieces, strict=True)
        }
        for id in dict.fromkeys(reading.step.run for _, reading in states):
            own = [(time, [reading], []) for time, reading in states if reading.step.run == id]
            final = list({readings[0].step.id: readings[0] for _, readings, _ in own}.values())
            runs.append(
                assemble_run(
                    id, final, self.events, LongResults(pieces), now := self.clock + timedelta(minutes=minutes)
                )
            )
            tally = RunAnalyzer(id)
            for _, *news in sorted(own + [(event.time, [], [event]) for event in self.events], key=lambda one: one[0]):
                tally.add(*news)
                tally.summary()
            steps = {None, *(step.id for step in runs[-1].steps)}
            assert (runs[-1].step_count, {one.step for one in runs[-1].findings} - steps) == (len(steps) - 1, set())
            assert tally.summary().as_of(now) == runs[-1].summary()
        return runs

    def run(self, minutes=60):
        [run] = self.runs(minutes)
        return run

    def found(self):
        """Each finding's kind, and whether the run got over it."""
        return [(finding.kind, finding.recovered) for finding in self.run().findings]


class Talk:
    """One conversation on Chat Completions. Each method sends its history, and returns the step's id."""

    def __init__(self, story, task, system, tools, options):
        self.story, self.system, self.options = story, system, options
        self.tools = [tool(one) if isinstance(one, str) else one for one in tools]
        self.messages = [{"role": "user", "content": task}]
        self.body = {"model": "gpt-4o-mini"}

    def send(self, reply, usage=None, **more):
        system = [{"role": "system", "content": self.system}] * bool(self.system)
        body = self.body | {"messages": system + self.messages} | ({"tools": self.tools} if self.tools else {})
        return self.story.send(body, reply and reply | ({"usage": usage} if usage else {}), **self.options | more)

    def says(self, text="Done.", finish="stop", **more):
        reply = completion(text)
        reply["choices"][0]["finish_reason"] = finish
        step = self.send(reply, **more)
        self.messages.append(reply["choices"][0]["message"])
        return step

    def asks(self, *calls, **more):
        """Each call is a name and its arguments, which may be raw text."""
        made = [call(name, given) for name, given in calls]
        for one, (_, given) in zip(made, calls, strict=True):
            one["function"]["arguments"] = given if isinstance(given, str) else json.dumps(given)
        step = self.send(reply := completion(calls=made), **more)
        self.messages.append(reply["choices"][0]["message"])
        return step

    def gets(self, *results):
        asked = self.messages[-1]["tool_calls"]
        pairs = zip(asked, results, strict=False)
        self.messages += [{"role": "tool", "tool_call_id": one["id"], "content": result} for one, result in pairs]

    def uses(self, name, result="ok", usage=None, **arguments):
        step = self.asks((name, arguments), usage=usage)
        self.gets(result)
        return step

    def hears(self, text):
        self.messages.append({"role": "user", "content": text})

    def fails(self, status=429, message="slow down", **more):
        return self.send({"error": {"message": message}}, status=status, **more)

    def is_left(self, **more):
        return self.send(None, fault=Fault("abandoned", "the client left"), **more)


WEATHER = [("get_weather", {"city": "Paris"}), ("get_weather", {"city": "Rome"})]
BOOK = [("book_hotel", {"city": "Rome"})]


def trip(run="trip"):
    """Two calls for the weather, a booking, and its result as the answer."""
    talk = (story := Story(run)).talk(system="You book tirps.", tools=["get_weather", "book_hotel"])
    talk.asks(*WEATHER)
    talk.gets("18C", "24C")
    talk.asks(*BOOK)
    talk.gets("booked")
    talk.says("booked")
    return story.recording()
