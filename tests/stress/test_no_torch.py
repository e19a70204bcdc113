"""Stress runs with the core install alone, on simulated nodes and on a real GPU."""

import json

import pytest

from gisagent.health.failed_tests import StressRun
from gisagent.stress.worker.builtin.units import UNITS
from tests.stress.support import ONE, codes, stress
from tests.support import gisagent

pytestmark = pytest.mark.usefixtures("no_torch")


def test_each_card_is_tested_in_the_units_that_it_has(node):
    status, report, _ = stress(node, "--dcgm-group")
    assert (status, report["verdict"]["warnings"]) == (0, [])
    results = {gpu["name"].split("GeForce ")[1]: gpu["stress"] for gpu in report["gpus"]}
    for name, sms, tested in (("RTX 4090", 128, 15), ("RTX 3090", 82, 14), ("GTX 1080 Ti", 28, 9)):
        units = results[name]["units"]
        assert [unit["unit"] for unit in units] == list(UNITS)
        assert sorted(unit["sms_tested"] for unit in units) == [0] * (15 - tested) + [sms] * tested
        assert all(bool(unit["checks"]) != bool(unit["not_tested"]) for unit in units)
    for result in results.values():
        assert [result[key] for key in ("dtype", "flops_per_second", "products_checked")] == [
            None
        ] * 3
        assert (result["wrong_results"], result["memory_errors"]) == (0, 0)
        assert result["memory_passes"] >= 7
    assert results["GTX 1080 Ti"]["builtin_dtype"] == "builtin_fp32"


def test_the_report_names_the_part_that_is_wrong_and_what_was_not_tested(node):
    words = ("--torch", "1", "--duration", "0.2", "--inject-fault", "sm:81:sfu", "--output", "out")
    done = node.run("run-stress", *words)
    (fault,) = node.json("report", "out")["jobs"][0]["gpus"][0]["stress"]["faults"]
    assert (done.returncode, fault["unit"], fault["sm"]) == (1, "sfu", 81)
    text = " ".join(done.stdout.split())
    assert f"SM 81 gave a wrong sfu result in lane {fault['lane']}" in text
    assert f"--seed {fault['seed']} repeats" in text
    assert "Not tested: tensor_fp8 (this card does not have it)" in text


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("--inject-fault sm:28:fp32", "SMs 0 to 27"),
        ("--inject-fault sm:0:tensor_fp8", "does not run here"),
        ("--units tensor_fp8", "does not have it"),
        ("--memory 12G", "MiB are free"),
    ],
)
def test_what_the_card_cannot_do_is_inconclusive(node, words, said):
    status, report, _ = stress(node, "--torch", "2", *words.split())
    assert (status, codes(report)) == (3, {"unsupported"})
    assert said in report["verdict"]["reasons"][0]["message"]


def test_chosen_units_run_alone_and_one_that_the_card_lacks_is_warned_of(node):
    status, report, _ = stress(node, "--torch", "2", "--units", "sfu,tensor_fp8", "--seed", "9")
    result = report["gpus"][0]["stress"]
    assert (status, codes(report, "warnings"), result["seed"]) == (0, {"unit_untested"}, 9)
    assert [(unit["unit"], unit["sms_tested"]) for unit in result["units"]] == [
        ("sfu", 28),
        ("tensor_fp8", 0),
    ]
    assert result["builtin_flops_per_second"] is None


def test_a_pulsed_run_passes_without_a_warning_of_its_low_power(simulate):
    node = simulate(ONE)
    node.simulation.inject("reading", name="power_watts", value=300)
    status, report, _ = stress(node, "--pulse", duration="2.5")
    assert (status, report["verdict"]["warnings"]) == (0, [])
    assert report["gpus"][0]["stress"]["pulsed"]
    assert "power supply" in " ".join(node.run("run-stress", "--help").stdout.split())


def test_nodes_are_ranked_by_the_builtin_engines_speed(simulate):
    node = simulate(ONE)
    for host in "ab":
        stress(
            node, "--id", "x", "--output", "out", duration="0.2", env={"GISAGENT_NODE_NAME": host}
        )
    (ranking,) = node.json("report", "out")["rankings"]
    assert (ranking["dtype"], len(ranking["cards"])) == ("builtin_tensor_fp16", 2)


@pytest.mark.parametrize(
    ("failed", "passed", "covers"),
    [
        ({"unit_fp32": 30, "unit_sfu": 30}, {"unit_fp32": 28, "unit_sfu": 40, "fp16": 9}, True),
        ({"unit_fp32": 30, "unit_sfu": 30}, {"unit_fp32": 60}, False),
        ({"unit_fp32": 60}, {"unit_fp32": 4, "unit_sfu": 56}, False),
        ({"fp16": 60}, {"unit_fp16": 20, "fp16": 40}, False),
        ({"fp16": 40}, {"unit_fp16": 20, "fp16": 40}, True),
    ],
)
def test_a_failure_stands_until_a_pass_has_run_each_test_for_as_long(failed, passed, covers):
    before, after = (StressRun("0", None, 60, seconds_by_test=each) for each in (failed, passed))
    assert after.covers(before) == covers


def on_the_gpu(*words):
    done = gisagent("run-stress", "--torch", "0", "--json", *words)
    return done.returncode, json.loads(done.stdout)["gpus"][0]


@pytest.mark.gpu
def test_a_real_gpu_passes_in_every_unit_on_every_sm():
    status, gpu = on_the_gpu("--duration", "3", "--memory", "100%")
    assert status == 0, gpu["verdict"]
    tested = [unit for unit in gpu["stress"]["units"] if not unit["not_tested"]]
    assert len(tested) >= 8
    assert all(unit["sms_tested"] == unit["sms_total"] for unit in tested)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("fault", "code"),
    [
        ("nan", "wrong_result"),
        ("repeat", "wrong_reference"),
        ("memory", "memory_error"),
        ("sm:0:fp64", "wrong_result"),
    ],
)
def test_a_real_gpu_fails_with_an_injected_fault(fault, code):
    status, gpu = on_the_gpu("--duration", "0.2", "--memory", "1G", "--inject-fault", fault)
    assert (status, codes(gpu)) == (1, {code})
