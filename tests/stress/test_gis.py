import csv
import re
import signal
import subprocess
import sys

import pytest

from tests.support import eventually

GIS = [sys.executable, "-c", "from gisagent.cli.main import gis; gis()"]


def gis(node, *words):
    return subprocess.run([*GIS, *words], cwd=node.folder, capture_output=True, text=True)


def readings(node):
    paths = list(node.folder.glob("gpu_temps_*.csv"))
    return list(csv.DictReader(paths[0].read_text().splitlines())) if paths else []


def test_gis_alone_holds_95_percent_on_all_gpus_until_ctrl_c(node, quick_workers):
    def loaded():
        return [r for r in readings(node) if {r[f"GPU{n}_Util"] for n in range(3)} == {"95"}]

    with subprocess.Popen(GIS, cwd=node.folder, stdout=subprocess.DEVNULL) as process:
        try:
            eventually(lambda: len(loaded()) > 1, 180)
            process.send_signal(signal.SIGINT)
            assert process.wait(120) == 0
        finally:
            process.kill()
    (log,) = node.folder.glob("*.log")
    assert re.fullmatch(r"gpu_stress_test_\d{8}_\d{6}\.log", log.name)
    assert "pass" in log.read_text().lower()
    row = loaded()[0]
    assert list(row)[:5] == [
        "Timestamp",
        "GPU0_Temp",
        "GPU0_Mem_Temp",
        "GPU0_Util",
        "GPU0_Mem_Util",
    ]
    assert re.fullmatch(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d", row["Timestamp"])


@pytest.mark.torch
def test_cuda_is_the_nvml_index_and_an_old_cache_is_neither_trusted_nor_an_error(node):
    (node.folder / "old.json").write_text('{"mapping": {"0": 0, "1": 1, "2": 2}}')
    old = "--size 48 --fp16 --util 50 --interval 0.25 --detection-duration 4.0"
    done = gis(node, *f"--cuda 0 2 {old} --mapping-file old.json --duration 1".split())
    assert done.returncode == 0, done.stderr
    assert "wrote gpu_stress_test_" in done.stderr
    assert "--cuda 0 is NVML's index; CUDA and torch call it 2" in done.stderr
    assert ("50", "", "50") in {tuple(r[f"GPU{n}_Util"] for n in range(3)) for r in readings(node)}


def test_list_shows_the_map_with_benchmarks_and_writes_no_files(simulate, quick_workers):
    node = simulate({"cards": [{"model": "rtx4090"}]})
    done = gis(node, "--list", "--no-cache", "--detailed-benchmark")
    assert done.returncode == 0, done.stderr
    assert all(word in done.stdout for word in ("4090", "score", "TFLOP/s"))
    assert list(node.folder.iterdir()) == []


def test_a_reader_that_leaves_early_does_not_make_a_gpu_fail(node, quick_workers):
    with subprocess.Popen([*GIS, "--list"], stdout=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.wait(180) == 0


def test_an_error_names_the_option_as_it_was_typed(node):
    done = gis(node, "--cuda", "first")
    assert (done.returncode, done.stderr.startswith("error: --cuda:")) == (2, True)
