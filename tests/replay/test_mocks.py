"""Reading a mocks file."""

import pytest

from playhead.replay.mocks import load_mocks
from playhead.schemas.errors import PlayheadError


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (" ", "no [[mock]]"),
        ('[[mock]]\ntool = "a"\nreslt = 1', "Did you mean result"),
        ('[[mock]]\ntool = "a"', "does nothing"),
        ('[[mock]]\ntool = "a"\nresult = 1\nerror = "x"', "both result and error"),
        ('[[mock]]\ntool = "a"\nsequence = [{ error = "x", dely_ms = 1 }]', "sequence[1].dely_ms"),
        ('[[mock]]\ntool = "a"\npython = "none.py:f"', "no file"),
        ("[[fault]]\nstatus = 200", "fault[1].status"),
    ],
)
def test_an_invalid_mocks_file_is_refused_with_the_reason(tmp_path, text, message):
    path = tmp_path / "mocks.toml"
    path.write_text(text)
    with pytest.raises(PlayheadError) as raised:
        load_mocks(path)
    assert message in str(raised.value)
