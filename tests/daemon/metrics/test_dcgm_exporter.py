import os
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gisagent.daemon.metrics.dcgm_exporter.counters import (
    ALIASES,
    KNOWN,
    parse_counters,
    read_counters,
)
from tests.support import eventually

pytestmark = pytest.mark.slow

# The six that dcgm-exporter's own Grafana dashboard queries.
DASHBOARD = [
    *(f"DCGM_FI_DEV_{name}" for name in ("GPU_TEMP", "POWER_USAGE", "SM_CLOCK", "GPU_UTIL")),
    *("DCGM_FI_DEV_FB_USED", "DCGM_FI_PROF_PIPE_TENSOR_ACTIVE"),
]
TEMPERATURE = "DCGM_FI_DEV_GPU_TEMP"
ENERGY = "DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION"
CLEAN = f"# Name, type, help\n{TEMPERATURE}, gauge, Heat (in C).\n{ENERGY}, counter, Energy.\n"


def job(number):
    return f"0::/system.slice/slurmstepd.scope/job_{number}/step_0/user/task_0"


def test_the_default_set_has_dcgm_exporters_names_types_units_and_labels(simulate, serve):
    node = simulate("server")
    card = node.cards[1]
    node.simulation.set_load(card.uuid, 5_000_001, 0.57, 3 * 2**30)
    daemon = serve("--dcgm-exporter-metrics")
    scrape = daemon.until(lambda s: s.value("DCGM_FI_DEV_NVLINK_BANDWIDTH_TOTAL", gpu="1"))
    assert scrape.labels(TEMPERATURE, gpu="1") == {
        "gpu": "1",
        "UUID": card.uuid,
        "pci_bus_id": "00000000:0B:00.0",
        "device": "nvidia1",
        "modelName": "NVIDIA H200",
        "hostname": "node1",
        "DCGM_FI_DRIVER_VERSION": "580.178.04",
    }
    values = [scrape.value(name, gpu="1") for name in DASHBOARD[1:]]
    assert values == [pytest.approx(428.96, abs=0.01), 1755, 57, 3072, pytest.approx(0.456)]
    assert scrape.value(ENERGY, gpu="1") == pytest.approx(
        1_000 * scrape.value("gpu_energy_joules_total", uuid=card.uuid)
    )
    nvlink = scrape.value("DCGM_FI_DEV_NVLINK_BANDWIDTH_TOTAL", gpu="1")
    assert nvlink == pytest.approx(0.57 * 2 * 2**20 / 1_000, rel=0.5)
    assert f"# TYPE {ENERGY} counter\n{ENERGY}{{" in scrape.text
    # Of the 25, a card that is no vGPU lacks the licence.
    assert len({name for name in scrape.names if name.startswith("DCGM_")}) == 24


def test_prometheus_gets_the_format_in_which_the_counters_keep_their_type(node, serve):
    daemon = serve("--dcgm-exporter-metrics")
    both = daemon.get("/metrics", headers={"Accept": "application/openmetrics-text,*/*;q=0.1"})
    assert f"# TYPE {ENERGY} counter" in both.body.decode()
    only = daemon.get("/metrics", headers={"Accept": "application/openmetrics-text"}).body.decode()
    assert f"# TYPE {ENERGY} unknown\n{ENERGY}{{" in only


def test_gpu_is_dcgms_id_even_while_the_engine_is_down_and_nvmls_index_without_dcgm(node, serve):
    def numbers(scrape):
        return [scrape.labels(TEMPERATURE, UUID=card.uuid)["gpu"] for card in node.cards]

    daemon = serve("--dcgm-exporter-metrics")
    assert numbers(daemon.scrape()) == [*"210"]
    node.simulation.inject("dcgm_stopped")
    assert numbers(daemon.until_value("source_up", 0, source="dcgm")) == [*"210"]
    daemon.stop()
    assert numbers(serve("--dcgm-exporter-metrics", "--dcgm-host", "off").scrape()) == [*"012"]


@pytest.mark.case("T13")
@pytest.mark.parametrize(
    ("flags", "keys"),
    [
        (("--hostname-label", "Hostname"), {"UUID", "Hostname"}),
        (("--hostname-label", "hostname", "-o"), {"uuid", "hostname"}),
        (("-n", "--hostname-label", "both"), {"UUID"}),
    ],
)
def test_the_labels_can_be_spelt_either_way_and_ours_never_change(node, serve, flags, keys):
    scrape = serve("--dcgm-exporter-metrics", *flags).scrape()
    assert (
        set(scrape.labels(TEMPERATURE, gpu="0")) & {"UUID", "uuid", "Hostname", "hostname"} == keys
    )
    assert list(scrape.all("gpu_temperature_celsius")[0].labels) == ["uuid"]


def test_slices_stand_for_their_card_under_its_uuid(simulate, serve, tmp_path):
    node = simulate("mig")
    card = node.cards[0]
    node.simulation.set_load(card.slices[1].uuid, 5_000_001, 1, 2**30)
    (tmp_path / "0.2").write_text("77\n")
    scrape = serve("--dcgm-exporter-metrics", "--hpc-job-mapping-dir", tmp_path).scrape()
    rows = [
        (s.labels["GPU_I_PROFILE"], s.labels["GPU_I_ID"], s.labels.get("hpc_job"), s.value)
        for s in scrape.all("DCGM_FI_DEV_FB_USED", UUID=card.uuid)
    ]
    assert rows == [
        ("3g.71gb", "1", None, 0),
        ("2g.35gb", "2", "77", 1024),
        ("1g.18gb", "3", None, 0),
    ]


def test_the_mapping_folder_labels_each_job_and_leads_nowhere_else(node, serve, tmp_path):
    folder = tmp_path / "jobs"
    daemon = serve("--dcgm-exporter-metrics", "--hpc-job-mapping-dir", folder)
    folder.mkdir()
    (folder / "0").write_bytes(b'\xef\xbb\xbf41\r\n\r\n 42 \r\n41\r\na"} 1\r\n')
    (tmp_path / "private").write_text("secret\n")
    (folder / "1").symlink_to(tmp_path / "private")
    os.mkfifo(folder / "2")
    scrape = daemon.until(lambda scrape: len(scrape.all(TEMPERATURE, gpu="0")) == 3)
    assert [s.labels["hpc_job"] for s in scrape.all(TEMPERATURE, gpu="0")] == ["41", "42", 'a"} 1']
    assert "hpc_job" not in {
        **scrape.labels(TEMPERATURE, gpu="1"),
        **scrape.labels(TEMPERATURE, gpu="2"),
    }


def test_without_the_folder_a_job_labels_its_own_card_and_a_shared_card_counts_once(node, serve):
    alone, shared = node.cards[0].uuid, node.cards[1].uuid
    for number, uuid in enumerate((alone, shared, shared), 1):
        node.simulation.set_load(uuid, 5_000_000 + number, 0.3, cgroup=job(number))
    scrape = serve("--dcgm-exporter-metrics").until_value("jobs", 3)
    assert scrape.labels(TEMPERATURE, UUID=alone)["hpc_job"] == "1"
    assert "hpc_job" not in scrape.labels(TEMPERATURE, UUID=shared)


def test_a_counters_file_picks_the_fields_and_what_is_skipped_is_named(node, serve, tmp_path):
    path, uuid = tmp_path / "counters.csv", node.cards[0].uuid
    path.write_text(
        "DCGM_FI_DEV_GPU_TEMPP, gauge, Misspelt.\n"
        "dcgm_gpu_temp, gauge, The old name.\n"
        "DCGM_FI_DEV_XID_ERRORS, gauge, Last XID.\n"
        "DCGM_EXP_XID_ERRORS_COUNT, counter, Recent XIDs.\n"
        "DCGM_FI_DEV_FB_USED_PERCENT, gauge, Share.\n"
        "DCGM_FI_DEV_MINOR_NUMBER, label, Minor.\n"
    )
    node.simulation.set_load(uuid, 5_000_001, 0, (11811160064 - 96468992) // 2)
    daemon = serve("-f", path)
    eventually(lambda: "line 1: 'DCGM_FI_DEV_GPU_TEMPP'" in daemon.log)
    assert f"Did you mean '{TEMPERATURE}'?" in daemon.log
    assert daemon.scrape().value("DCGM_EXP_XID_ERRORS_COUNT", UUID=uuid) == 0
    for _ in range(2):
        node.simulation.inject("xid", uuid, code=31)
    scrape = daemon.until_value("DCGM_EXP_XID_ERRORS_COUNT", 2, UUID=uuid, xid="31")
    assert scrape.value("DCGM_FI_DEV_XID_ERRORS", UUID=uuid, err_code="31") == 31
    assert scrape.value("DCGM_FI_DEV_FB_USED_PERCENT", UUID=uuid) == pytest.approx(0.5, abs=1e-3)
    assert scrape.labels("dcgm_gpu_temp", UUID=uuid)["DCGM_FI_DEV_MINOR_NUMBER"] == "1"
    assert len({name for name in scrape.names if name.lower().startswith("dcgm_")}) == 4


def test_its_flags_and_variables_work_and_ours_win(node, serve, tmp_path):
    (tmp_path / "counters.csv").write_text(CLEAN)
    variables = {
        "DCGM_EXPORTER_COLLECTORS": str(tmp_path / "counters.csv"),
        "DCGM_EXPORTER_LISTEN": "127.0.0.1:0",
        "DCGM_EXPORTER_INTERVAL": "30000",
        "DCGM_EXPORTER_NO_HOSTNAME": "true",
        "GISAGENT_NO_HOSTNAME": "false",
        "DCGM_EXPORTER_DEVICES_STR": "g",
    }
    daemon = serve(env=variables, listen=None, interval=None)
    assert daemon.scrape().value("interval_seconds") == 30
    assert "hostname" in daemon.scrape().labels(TEMPERATURE, gpu="0")
    assert "DCGM_EXPORTER_DEVICES_STR has no effect" in daemon.log
    daemon.stop()
    flags = ("-a", "localhost:0", "-c", "500", "-r", "localhost:5555")
    scrape = serve(*flags, env=variables, listen=None, interval=None).scrape()
    assert scrape.value("interval_seconds") == 0.5
    assert scrape.value("source_up", source="dcgm") == 1
    done = node.run("serve", env={**variables, "DCGM_EXPORTER_INTERVAL": "30s"})
    assert done.returncode == 2
    assert "DCGM_EXPORTER_INTERVAL is in milliseconds" in done.stderr


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace(", ", ";").encode(),
        CLEAN.replace(", ", "\t").encode(),
        CLEAN.replace(",", " ,   ").replace("\n", ",,\n,,\n\n   ").encode(),
        re.sub(r"[^,\n]+", lambda cell: f'"{cell[0].strip()}"', CLEAN).encode(),
        re.sub(r"[^,\n]+", lambda cell: f'"{cell[0]} "', CLEAN).encode(),
        CLEAN.replace(TEMPERATURE, TEMPERATURE.lower()).replace("gauge", "Gauge").encode(),
        CLEAN.replace("# Name", "sep=,\nOur GPUs\nDCGM FIELD").encode(),
        (CLEAN + CLEAN).encode(),
    ],
)
def test_the_counters_file_is_read_as_people_save_it(tmp_path, saved):
    (tmp_path / "counters.csv").write_bytes(saved)
    found = read_counters(tmp_path / "counters.csv", warn=pytest.fail)
    assert [(counter.name, counter.kind, counter.help) for counter in found] == [
        (TEMPERATURE, "gauge", "Heat (in C)."),
        (ENERGY, "counter", "Energy."),
    ]


def test_the_optional_fields_of_release_1_are_known_and_no_stranger_gets_a_false_hint():
    found, problems = parse_counters("dcgm_ecc_dbe_volatile_total\nDCGM_EXP_P2P_STATUS\n")
    assert [counter.field for counter in found] == ["DCGM_FI_DEV_ECC_DBE_VOL_TOTAL"]
    assert problems[0].endswith("and is skipped.")
    assert set(ALIASES.values()) <= KNOWN.keys()


def test_a_mangled_first_line_is_named_and_not_taken_for_a_heading():
    assert "line 1" in parse_counters(f"GPU TEMP, gauge, Heat.\n{ENERGY}\n")[1][0]


def test_a_line_needs_only_its_name_and_its_help_may_hold_commas():
    found, problems = parse_counters(f"{ENERGY}\n{TEMPERATURE}, guage, Heat, in C\n")
    assert (found[0], found[1].kind, found[1].help) == (KNOWN[ENERGY], "gauge", "Heat, in C")
    assert problems == [f"line 2: {TEMPERATURE} cannot be a 'guage', and is served as a gauge."]


@pytest.mark.parametrize(
    "text", ["", "# all off\n", "DCGM_FI_NO, gauge, x\n", "x" * 300_000], ids=len
)
def test_a_counters_file_with_nothing_to_serve_stops_the_start(node, tmp_path, text):
    (tmp_path / "counters.csv").write_text(text)
    done = node.run("serve", "--listen", "127.0.0.1:0", "-f", tmp_path / "counters.csv")
    assert done.returncode == 2
    assert "counters.csv" in done.stderr


@given(
    st.lists(st.sampled_from([TEMPERATURE, "gauge", "label", *',;\t"#\n\0 ']) | st.text(max_size=3))
)
def test_no_text_crashes_the_reader_or_makes_a_name_that_prometheus_refuses(pieces):
    found, problems = parse_counters("".join(pieces).replace("\r", "\n"))
    assert all(re.fullmatch(r"DCGM_FI_[A-Z0-9_]+", counter.name) for counter in found)
    assert {counter.kind for counter in found} <= {"", "gauge", "label"}
    assert all(problem.isprintable() for problem in problems)


def test_its_flags_are_not_ignored_in_silence(node, serve, tmp_path):
    assert "without --dcgm-exporter-metrics" in serve("--hpc-job-mapping-dir", tmp_path).log
