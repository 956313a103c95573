"""Takes a gate's result from an agent in any language."""

from playhead.journal.scrub import Scrubber
from playhead.schemas.events import LONGEST_NAME, LONGEST_NOTE, Checked, read_posted
from playhead.schemas.exchange import LONGEST_ID, Event, new_id, now

OWN_ROUTES = "_playhead"
CHECKS = "/checks"


def check_event(body: bytes, run: str | None, scrubber: Scrubber) -> Event:
    check = read_posted(body, Checked)
    # Scrubbed before it is shortened, so that no key is cut in two.
    evidence = scrubber.text(check.evidence, is_error=True)
    if len(evidence) > LONGEST_NOTE:
        evidence = f"{evidence[: LONGEST_NOTE // 2]}\n…\n{evidence[-LONGEST_NOTE // 2 :]}"
    step = check.step and scrubber.text(check.step)[:LONGEST_ID]
    return Checked(scrubber.text(check.name)[:LONGEST_NAME], check.ok, evidence, step).as_event(run, now(), new_id())
