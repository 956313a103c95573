"""A run as a test to download: a zip of its tape and a suite that has its case."""

import io
import tempfile
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from playhead.analysis.runs import numbers_of
from playhead.replay.cleaning import Cleaned, cleaned, marked
from playhead.replay.recordings import check_playable, ended_run
from playhead.replay.suites.adding import case_text, tape_name
from playhead.schemas.config import Config, RedactSettings
from playhead.schemas.recording import Recording
from playhead.schemas.tape_writer import write_tape

_HEAD = """\
# Unzip this where you start your agent, and run: playhead test {name}.toml
# To add it to a suite that you have, copy the [[case]] and the tape.
"""
_NO_COMMAND = """
# Put your agent here. {input} stands for the run's first message.
command = ["python", "agent.py", "{input}"]
"""
_EDITED = "# This is a replay's tape. If it has edited prompts or results, the test passes once your agent has them.\n"
_FAILING = """\
# This run has a failure, and a faithful replay of that passes. Fix the agent, and then fork:
#   playhead replay {tape} --live-from miss --save {tape} -- CMD
"""


def bundle_of(
    recording: Recording, command: Sequence[str], redact: RedactSettings, environment: Mapping[str, str]
) -> tuple[str, bytes]:
    """Its file name and its bytes. The tape loses its keys, as one that is exported to a suite does."""
    check_playable(recording)
    numbers, name = numbers_of(recording), tape_name(recording.run)
    redact = replace(redact, keys=True)
    recording = marked(cleaned(recording, redact, environment)[0], Cleaned(redact.presets_in_force))
    run, tape = ended_run(recording, Config()), f"tapes/{name}.jsonl"
    suite = _HEAD.format(name=name) + _EDITED * bool(run.replay_of) + _FAILING.format(tape=tape) * bool(run.cause)
    packed = io.BytesIO()
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        write_tape(recording, numbers, path := Path(folder, "tape.jsonl"))
        archive.write(path, tape)
        archive.writestr(f"{name}.toml", f"{suite}{_NO_COMMAND * (not command)}\n{case_text(run, tape, command)}")
    return f"playhead-test-{name}.zip", packed.getvalue()
