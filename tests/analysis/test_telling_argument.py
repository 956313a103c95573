"""Which argument a tool step's label shows."""

import pytest

from playhead.analysis.telling_argument import find_telling_argument


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"description": "Run the tests", "timeout": 5, "command": "pytest -q"}, "pytest -q"),
        ({"command": ["git", "status"], "workdir": "/app"}, "git status"),
        ({"content": "print()", "targetFile": "app.py"}, "app.py"),
        ({"file_path": "/home/someone/projects/shop/src/cart.py"}, "…/src/cart.py"),
        ({"path": "src", "pattern": "TODO"}, "TODO"),
        ({"reason": "The user asked", "force": True, "city": "Rome", "nights": 2}, "Rome"),
        ({"description": "Find the bug"}, "Find the bug"),
        ({"command": " ", "注文": 42}, "42"),
        ({"todos": [{"text": "x"}]}, ""),
        ("not json", "not json"),
        (None, ""),
    ],
)
def test_the_telling_argument(arguments, expected):
    assert find_telling_argument(arguments) == expected
