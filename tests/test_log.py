"""The logger escapes what a terminal would obey."""

from trainer_ext.log import printable


def test_control_characters_are_spelled_out():
    assert printable([{"content": "\x1b[2J\x9b\rok\n"}]) == [{"content": "\\x1b[2J\\x9b\\x0dok\n"}]
