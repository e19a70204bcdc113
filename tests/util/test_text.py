"""A file gives the text that was saved in it, whichever editor saved it."""

import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gisagent.util.errors import UsageError
from gisagent.util.text import decode, read_text

UNICODE = [
    lambda text: text.encode(),
    lambda text: text.encode("utf-8-sig"),
    lambda text: f"\ufeff{text}".encode("utf-16-le"),
    lambda text: f"\ufeff{text}".encode("utf-16-be"),
]
# Statistical detection gets many of these wrong.
HARD = ["", "a", "é", "Ã©", "€", "名", "🙂", "\x1b[0m\x07é", "a\0b\0", "§±×÷¤" * 9, "+/v8 a"]  # noqa: RUF001
HARD += ["# coding: cp1252\né", "Привет, 世界, مرحبا", "x" * 100_000 + "é"]


@pytest.mark.parametrize("save", UNICODE)
def test_short_and_unusual_unicode_is_read_exactly(save):
    assert [decode(save(text)) for text in HARD] == HARD


@given(st.text(st.characters(codec="utf-8", exclude_characters="\r\ufeff")))
def test_any_unicode_is_read_exactly(text):
    # In UTF-16, a mark followed by NUL is the mark of UTF-32.
    text = text.lstrip("\0")
    assert {decode(save(text)) for save in UNICODE} == {text}


@pytest.mark.parametrize("form", ["{}", "name = 'Jos{}'\n", "x" * 5_000 + "{} " + "y" * 5_000])
def test_one_windows_character_is_read_exactly(form):
    for character in bytes(range(128, 256)).decode("cp1252", errors="ignore"):
        text = form.format(character)
        assert decode(text.encode("cp1252")) == text


def test_every_kind_of_line_end_becomes_a_newline():
    assert decode(b"a\r\nb\rc\n") == "a\nb\nc\n"


def test_a_file_in_another_encoding_is_refused_with_the_fix(tmp_path):
    (tmp_path / "c.toml").write_bytes("# 設定、\n".encode("shift_jis"))
    with pytest.raises(UsageError, match=r"config file .*c\.toml is not UTF-8.* save the file as"):
        read_text(tmp_path / "c.toml", "config file", 100)


def test_a_job_loads_no_encoding_detection(node):
    command = [sys.executable, "-X", "importtime", "-m", "gisagent", "job", "run", "--", "true"]
    # The second run reads the map from the cache.
    for _ in range(2):
        done = subprocess.run(command, cwd=node.folder, capture_output=True, text=True, check=True)
        assert "gisagent.util.text" in done.stderr
        assert "charset_normalizer" not in done.stderr
