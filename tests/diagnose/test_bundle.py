"""The archive for a vendor: what is in it, what is not, and that it says so."""

import json
import os
import tarfile
import time
from contextlib import closing
from dataclasses import replace
from functools import partial

import pytest

from gisagent.diagnose.bundle import Bundle
from gisagent.health.history.card import CardHistory
from gisagent.health.history.events import Event, Identity
from gisagent.health.history.store import HistoryStore
from gisagent.model.job_info import JobInfo
from gisagent.model.report import GpuReport, ProcessReport, Report
from gisagent.model.report_results import Reason, Verdict
from gisagent.records.store import write_record
from gisagent.settings import load_settings
from gisagent.sources.machine import Machine

SMI = """\
GPU 00000000:01:00.0
    Serial Number                         : 1650
    Processes
        Process ID                        : 424242
            Name                          : /home/secret/python
secret after a line break
            Used GPU Memory               : 10 MiB
    Capabilities
        EGM                               : disabled

GPU 00000000:02:00.0
    Serial Number                         : 1651
    Processes
        Process ID                        : 424242
            Name                          : secret
"""


def opened(path):
    with tarfile.open(path) as archive:
        assert {(entry.uname, entry.uid) for entry in archive} == {("", 0)}
        files = {e.name.partition("/")[2]: archive.extractfile(e).read().decode() for e in archive}
    assert "secret" not in str(files)
    missing = json.loads(files["manifest.json"])["missing"]
    return files, "\n".join(f"{each['what']}: {each['reason']}" for each in missing)


def record(folder, uuid, run_id, verdict):
    gpu = GpuReport("node1", uuid, verdict=verdict, processes=(ProcessReport(7, "secret"),))
    job = JobInfo("secret", "secret", "stress", "secret", end_timestamp_seconds=time.time())
    write_record(folder, Report(job, True, (run_id * 12,), gpus=(gpu,), notes=("secret",)))


def test_it_holds_the_evidence_and_no_names(node):
    uuid, kept = node.cards[1].uuid, node.settings.state_folder / "recordings"
    failed = Verdict("fail", (Reason("cuda_error", "in /home/secret/x.py at 3 GB/s", "Again."),))
    record(kept, uuid, "a", failed)
    record(node.folder / "out", uuid, "b", failed)
    record(kept, uuid, "c", Verdict("pass"))
    record(kept, uuid, "d", replace(failed, warnings=(Reason("injected_fault", "", ""),)))
    record(kept, node.cards[0].uuid, "e", failed)
    node.simulation.inject("xid", uuid, code=31, text="pid=7, name=a, secret, Ch 00000008")
    node.simulation.inject("kernel_line", text="NVRM: API mismatch: the client 'secret' has")
    node.simulation.inject("kernel_line", text="oom-kill: task=secret")
    done = node.run("history", "--uuid", uuid, "--bundle", "b.tar.gz", "--reports", "out")
    assert done.returncode == 0, done.stderr
    files, missing = opened(node.folder / "b.tar.gz")
    assert [gpu["uuid"] for gpu in json.loads(files["history.json"])["gpus"]] == [uuid]
    assert [name for name in files if "/" in name] == [f"reports/0{n}-stress.json" for n in (1, 2)]
    assert "in [path removed] at 3 GB/s" in files["reports/01-stress.json"]
    assert files["kernel.txt"].endswith("): 31, [process removed], Ch 00000008\n")
    assert "kernel.txt: 1 of the driver's lines may name a process" in missing


def test_what_could_not_be_had_is_named_with_the_reason(node):
    uuid = node.cards[0].uuid
    with closing(HistoryStore(node.settings, pytest.fail)) as store:
        store.change(
            uuid, partial(CardHistory.see, time=time.time(), identity=Identity(host="node1"))
        )
        failed = Event(time.time(), "node1", "stress", "fail", "fail")
        store.change(uuid, partial(CardHistory.add, event=failed))
    for fault in ("no_driver", "no_kernel_log"):
        node.simulation.inject(fault)
    done = node.run("history", "--uuid", uuid, "--bundle", "b.tar.gz")
    files, missing = opened(node.folder / "b.tar.gz")
    assert set(files) == {"manifest.json", "history.json"}
    for words in ("nvidia-smi is not on PATH", "log cannot be read", "no record was found"):
        assert words in missing
        assert words in done.stderr


class NoKernelLines(Machine):
    def read_kernel_log(self):
        return []


@pytest.mark.parametrize("host", ["node1", "node2"])
def test_nvidia_smis_processes_are_removed_and_another_hosts_card_gets_none_of_it(
    tmp_path, monkeypatch, host
):
    program = tmp_path / "nvidia-smi"
    program.write_text(f"#!/bin/sh\ncat <<'END'\n{SMI}END\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.defpath}")
    bundle = Bundle(load_settings(), [CardHistory("GPU-1", identity=Identity(host=host))])
    bundle.add_node(NoKernelLines())
    bundle.write(tmp_path / "b.tar.gz")
    files, missing = opened(tmp_path / "b.tar.gz")
    said = files.get("nvidia-smi-q.txt", "")
    assert "424242" not in said
    assert all(word in said for word in ("1650", "EGM", "1651")) == (host == "node1")
    assert ("another host" in missing) == (host == "node2")
