from pathlib import Path

import pytest

from gotl_protocol.errors import GotlError
from gotl_protocol.wire.keys import parse_key
from support.endpoints import KEY

KEY_TEXT = (Path(__file__).parents[2] / "formats" / "key-1.txt").read_text()


@pytest.mark.parametrize("text", [KEY_TEXT, KEY_TEXT.upper(), f"# tank\r\n\r\n {KEY_TEXT.strip()} \r\n"])
def test_the_key_format_opens(text):
    assert parse_key(text, "key").id == KEY.id


@pytest.mark.parametrize(
    ("text", "message"),
    [("", "not a file with"), (KEY_TEXT[:-5], "damaged"), (KEY_TEXT.replace("-1", "-2"), "upgrade")],
)
def test_a_bad_key_file_is_named(text, message):
    with pytest.raises(GotlError, match=message) as caught:
        parse_key(text, "tank.key")
    assert "tank.key" in str(caught.value)
