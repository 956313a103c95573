"""What Playhead loads inside an agent's process."""

import subprocess
import sys

LIST_NEW_PACKAGES = """
import sys
before = set(sys.modules)
from playhead import check, handoff, labels, tool
print(*{name.partition(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)
"""


def test_the_hook_and_the_labels_need_only_the_standard_library():
    result = subprocess.run([sys.executable, "-c", LIST_NEW_PACKAGES], capture_output=True, text=True, check=True)
    assert result.stdout.split() == ["playhead"]
