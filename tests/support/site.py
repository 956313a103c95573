"""A running `serve` for tests of the dashboard, and stories to write straight into its journal."""

import contextlib
import itertools
import json

from msgspec.structs import replace

from playhead.config.home import Home
from playhead.schemas.exchange import Labels
from support.http import JSON, Upstream, fetch, wait_for
from support.journals import write
from support.processes import Workspace
from support.provider import call, completion, model
from support.stories import Story, tool


class Site:
    """A `serve`, with its workspace and the local provider that its upstreams point to."""

    def __init__(self, workspace, provider, env):
        self.workspace, self.provider, self.env = workspace, provider, env
        self.start()

    def start(self):
        """Start `serve`, as a test may do again after stopping it."""
        urls = {"openai": f"{self.provider.url}/v1", "anthropic": self.provider.url, "gemini": self.provider.url}
        self.serve = self.workspace.serve(*(f"--upstream={k}={v}" for k, v in urls.items()), **self.env)
        self.api, self.get = self.serve.api, self.serve.get

    def tell(self, story):
        """Record a story, and return its run."""
        write(Home(self.workspace.home), *story.exchanges, events=story.events)
        return self.api(f"runs/{self.api(f'steps/{story.exchanges[0].id}')['run']}")

    def ask(self, path, body, headers=None):
        return fetch(self.serve.dashboard_port, "POST", f"/api/{path}", body, JSON | (headers or {}))

    def replay(self, step, **changes):
        """Replay from a step, wait for the end, and return the original and the replay side by side."""
        started = self.ask(f"steps/{step}/replay", changes)
        assert started.status == 202, started.text
        return wait_for(lambda: not (diff := self.api(f"diff?b={started.json['run']}"))["is_running"] and diff)

    def answers_with(self, answer):
        self.provider.answer = answer
        self.provider.seen.clear()


@contextlib.contextmanager
def site_in(folder, settings="", **env):
    with Workspace(folder) as workspace, Upstream(model) as provider:
        workspace.configure(settings.replace("PROVIDER", provider.url))
        yield Site(workspace, provider, env)


def failed_booking(label, task="Book a room in Rome"):
    """Steps 1 and 2 get the weather, step 3 asks for the booking, step 4 fails, and step 5 repeats its result."""
    tools = [tool("get_weather", description="The weather."), tool("book_hotel", description="Book a room.")]
    talk = (story := Story(label)).talk(task, "You book trips.", tools)
    talk.uses("get_weather", "24C", city="Rome")
    talk.uses("book_hotel", "Error: no rooms", city="Rome")
    talk.says("Error: no rooms")
    return story


def booker(request):
    """The model of `failed_booking`."""
    messages = json.loads(request.body)["messages"]
    names = ["get_weather", "book_hotel"][sum(message["role"] == "assistant" for message in messages) :]
    return 200, JSON, completion(calls=[call(names[0])]) if names else completion(messages[-1]["content"])


def support_chat(label, turns=("Hi", "How long does a refund take?"), user=None, session=None, minute=0):
    """A chat in which the agent answers each turn with "About " and the turn. Step N has the Nth turn."""
    story = Story(label)
    story.tick(minute * 60)
    talk = story.talk(turns[0], "You are a support agent.")
    for turn, next_turn in zip(turns, [*turns[1:], ""], strict=True):
        talk.says(f"About {turn}")
        talk.hears(next_turn)
    labels = Labels(label, user=user, session=session)
    story.exchanges = [replace(sent, labels=labels) for sent in story.exchanges]
    return story


def long_story(label, turns, result="ok"):
    talk = (story := Story(label)).talk("Look everywhere", "You search.", ["look"])
    for turn in range(turns):
        talk.uses("look", f"place {turn}: {result}", city=f"city {turn}")
    return story, talk


PAYMENT_SETTINGS = """
[evaluators.by_card]
command = ["grep", "-q", "credit"]
sample = 0
"""
GIFT_FIRST = "You take payments. Use the gift card first. Be brief."


def payment(label, card="gift", task=None, source="evaluator"):
    """Step 3 asks for the payment, step 4 makes it, and step 5 reports it. Only the credit card passes `by_card`."""
    talk = (story := Story(label)).talk(task or f"Pay for {label}", GIFT_FIRST, ["look", "pay"])
    talk.uses("look")
    talk.uses("pay", "paid", card=card)
    talk.says(f"Paid by {card} card.")
    story.score(card == "credit", name="by_card" if source == "evaluator" else "default", source=source)
    return story


def payer(*cards):
    """The model of `payment`, and its simulator. It picks the cards in turn, unless its prompt has been corrected."""
    choices = itertools.cycle(cards)

    def answer(request):
        if "tools" not in request.json:
            return 200, JSON, completion("paid")
        messages = request.json["messages"]
        results = sum(message["role"] == "tool" for message in messages)
        if results == 0:
            return 200, JSON, completion(calls=[call("look", {})])
        if results == 1:
            card = next(choices) if messages[0]["content"] == GIFT_FIRST else "credit"
            return 200, JSON, completion(calls=[call("pay", {"card": card})])
        return 200, JSON, completion(f"Paid by {'credit' if 'credit' in json.dumps(messages[1:]) else 'gift'} card.")

    return answer
