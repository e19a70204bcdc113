"""The collector of the diagnoses that were published to the daemon."""

from collections.abc import Iterator

from gisagent.daemon.metrics.exposition import Metric, metric
from gisagent.daemon.metrics.inputs import ScrapeInputs
from gisagent.daemon.published import RESULTS


# fmt: off
def collect_diag(inputs: ScrapeInputs) -> Iterator[Metric]:
    present = {gpu.uuid for gpu in inputs.state.map.devices()}
    runs = [each for each in inputs.published.get("diag_result", {}).items() if each[0] in present]
    yield metric(
        "gisagent_diag_result", "uuid result",
        "1 for the last diagnosis's verdict and 0 for the others: pass, fail, inconclusive.",
        ((uuid, name, name == run["result"]) for uuid, run in runs for name in RESULTS))
    yield metric(
        "gisagent_diag_level", "uuid", "Level of the last diagnosis, from 1 to 4.",
        ((uuid, run.get("level")) for uuid, run in runs))
    yield metric(
        "gisagent_diag_action", "uuid action",
        "1 for the action that the last diagnosis asks for; test_again if it was inconclusive.",
        ((uuid, run["action"], 1) for uuid, run in runs if "action" in run))
    yield metric(
        "gisagent_diag_check", "uuid check result",
        "1 for each check of the last diagnosis, with its result: pass, warning, fail or skipped.",
        ((uuid, *check, 1) for uuid, run in runs for check in run.get("checks", {}).items()))
    yield metric(
        "gisagent_diag_finished_timestamp_seconds", "uuid", "When the last diagnosis ended.",
        ((uuid, run.get("time")) for uuid, run in runs))
# fmt: on
