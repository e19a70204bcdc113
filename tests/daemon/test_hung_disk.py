"""A file server that stops answering costs what is stored on it, and nothing else."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from gisagent.daemon import published
from gisagent.daemon.metrics import textfile
from gisagent.daemon.metrics.dcgm_exporter import job_mapping
from tests.support import eventually


class Disk:
    """Stands before a module's function, and holds its callers while it hangs."""

    def __init__(self, monkeypatch):
        self._monkeypatch = monkeypatch
        self._answers = threading.Event()
        self.calls = 0

    def hang(self, module, name):
        real = getattr(module, name)

        def call(*arguments, **options):
            self.calls += 1
            assert self._answers.wait(60)
            return real(*arguments, **options)

        self._monkeypatch.setattr(module, name, call)

    def recover(self):
        self._answers.set()


@pytest.fixture
def disk(monkeypatch):
    disk = Disk(monkeypatch)
    yield disk
    disk.recover()


@pytest.fixture
def written(tmp_path, monkeypatch):
    """A textfile that is always due, its path, its renderings to come, and its log."""
    monkeypatch.setattr(textfile, "PERIOD_SECONDS", 0)
    path, texts, log = tmp_path / "gpu.prom", ["up 1\n"], []
    return textfile.Textfile(path, lambda: texts[0], lambda _, t: log.append(t)), path, texts, log


def test_a_hung_textfile_holds_up_neither_a_round_nor_the_exit(written, disk, monkeypatch):
    file, path, _, log = written
    monkeypatch.setattr(textfile, "CLOSE_SECONDS", 0.01)
    disk.hang(textfile, "replace_file")
    for _ in range(5):
        file.update()
    file.close()
    assert eventually(lambda: disk.calls) == 1
    assert path.read_text() == ""
    assert len(log) == 1
    assert "does not answer" in log[0]
    disk.recover()
    eventually(lambda: not path.exists())


def test_a_textfile_that_cannot_be_rendered_is_removed_until_it_can(written):
    file, path, texts, log = written
    texts.clear()
    file.update()
    eventually(lambda: not path.exists())
    assert "IndexError" in log[0]
    texts.append("up 2\n")
    eventually(lambda: file.update() or path.exists())
    assert path.read_text() == "up 2\n"


def test_a_hung_mapping_folder_gives_no_old_job_and_is_read_again_once_it_answers(
    tmp_path, disk, monkeypatch
):
    log = []
    mapping = job_mapping.JobMapping(tmp_path, log.append)
    (tmp_path / "0").write_text("41\n")
    assert eventually(lambda: mapping.jobs(["0"])) == {"0": ["41"]}
    monkeypatch.setattr(job_mapping, "WAIT_SECONDS", 0.01)
    disk.hang(job_mapping, "_read_jobs")
    assert [mapping.jobs(["0"]) for _ in range(5)] == [{}] * 5
    assert eventually(lambda: disk.calls) == 1
    assert len(log) == 1
    assert "no hpc_job" in log[0]
    (tmp_path / "0").write_text("42\n")
    disk.recover()
    assert eventually(lambda: mapping.jobs(["0"])) == {"0": ["42"]}


def test_scrapes_at_one_time_all_get_the_mapped_jobs(tmp_path, monkeypatch):
    monkeypatch.setattr(job_mapping, "WAIT_SECONDS", 60)
    (tmp_path / "0").write_text("41\n")
    mapping = job_mapping.JobMapping(tmp_path, pytest.fail)
    with ThreadPoolExecutor(8) as scrapes:
        assert list(scrapes.map(mapping.jobs, [["0"]] * 200)) == [{"0": ["41"]}] * 200


def test_scrapes_do_not_pile_up_behind_a_slow_mapping_folder(tmp_path, monkeypatch):
    (tmp_path / "0").write_text("41\n")
    mapping = job_mapping.JobMapping(tmp_path, pytest.fail)
    with monkeypatch.context() as patch, mapping._turn:
        patch.setattr(job_mapping, "WAIT_SECONDS", 0.01)
        assert mapping.jobs(["0"]) == {}
    assert mapping.jobs(["0"]) == {"0": ["41"]}


def test_verdicts_are_served_while_their_disk_hangs_and_the_latest_is_saved(tmp_path, disk):
    def accept(result):
        verdicts.accept("stress_result", {"GPU-a": {"result": result}}, ["GPU-a"])

    verdicts = published.Published(tmp_path / "published.json", pytest.fail)
    disk.hang(published, "replace_file")
    accept("pass")
    eventually(lambda: disk.calls)
    for result in ("inconclusive", "pass", "fail"):
        accept(result)
    assert verdicts.verdict("GPU-a") == "fail"
    disk.recover()
    saved = partial(published.Published, tmp_path / "published.json", pytest.fail)
    eventually(lambda: saved().verdict("GPU-a") == "fail")
    assert disk.calls == 2
