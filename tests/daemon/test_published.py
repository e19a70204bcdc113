"""The file of the results that were published to the daemon."""

import pytest

from gisagent.daemon.published import Published


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[1]", "it is not a JSON object"),
        ('{"diag_result": {"GPU-a', "Unterminated string"),
        ('{"diag_result": {"GPU-a": {"result": "great"}}}', "the result of 'GPU-a' is not valid"),
    ],
)
def test_a_damaged_file_is_named_with_its_cause_and_the_next_step(tmp_path, text, cause):
    (path := tmp_path / "published.json").write_text(text)
    said = []
    assert not any(Published(path, lambda _, line: said.append(line)).current().values())
    (warning,) = said
    assert cause in warning and "`gisagent history`" in warning
