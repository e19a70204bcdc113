"""The collector of the daemon's own metrics and those of its sources."""

import sys
from collections import Counter
from collections.abc import Iterator

from gisagent import __version__
from gisagent.daemon.metrics.exposition import Metric, metric
from gisagent.daemon.metrics.inputs import ScrapeInputs


# fmt: off
def collect_agent(inputs: ScrapeInputs) -> Iterator[Metric]:
    state = inputs.state
    yield metric(
        "gisagent_build_info", "version python_version", "This build of gisagent.",
        [(__version__, sys.version.split()[0], 1)])
    yield metric(
        "gisagent_node_info", "host driver_version", "The node's name and its driver.",
        [(state.map.host, state.driver_version, 1)])
    yield metric("gisagent_simulated", "", "1 if the node is simulated.", [(state.map.simulated,)])
    yield metric(
        "gisagent_paused", "", "1 between gisagent pause and gisagent resume.", [(state.paused,)])
    yield metric(
        "gisagent_start_timestamp_seconds", "", "When the daemon started.", [(inputs.started,)])
    sources = {**state.map.sources, **inputs.jobs.sources}
    yield metric(
        "gisagent_source_up", "source", "1 if the source answers; 0 also where it is absent.",
        ((name, status.state == "up") for name, status in sources.items()))
    yield metric(
        "gisagent_source_expected", "source",
        "1 if the source ought to answer. Alert only on these.",
        ((name, name in state.expected_sources or name in inputs.jobs.sources) for name in sources))
    yield metric(
        "gisagent_source_info", "source state version mode", "A source's state and version.",
        ((name, s.state, s.version, s.mode, 1) for name, s in sources.items()))
    given = {uuid: Counter(sample.sources.values()) for uuid, sample in state.card_samples.items()}
    yield metric(
        "gisagent_gpu_readings", "uuid source", "How many of the card's readings each source gave.",
        ((uuid, source, given[uuid][source]) for uuid in given for source in ("dcgm", "nvml")))
    yield metric(
        "gisagent_sample_age_seconds", "", "Time since the last round of readings.",
        [(inputs.age(state.monotonic),)])
    yield metric(
        "gisagent_gpu_sample_age_seconds", "uuid", "Time since the card last answered.",
        ((uuid, inputs.age(state.answered.get(uuid))) for uuid in state.cards))
    yield metric(
        "gisagent_rounds_total", "", "Rounds of readings since the daemon started.",
        [(inputs.rounds,)])
    yield metric(
        "gisagent_interval_seconds", "", "Time between rounds of readings.", [(inputs.interval,)])
    errors = {**state.errors, ("daemon", "failure"): inputs.failures()}
    yield metric(
        "gisagent_errors_total", "source kind",
        "Failed calls, timeouts, crashes and dropped values.",
        ((source, kind, count) for (source, kind), count in errors.items()))
    yield metric(
        "gisagent_privilege", "privilege", "1 if the daemon has this optional access.",
        ((privilege.name, privilege.held) for privilege in inputs.privileges))
# fmt: on
