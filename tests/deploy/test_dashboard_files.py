"""The dashboards' JSON, as far as it can be judged without Grafana."""

import copy
import enum
import itertools
import json
import re
import sys
import typing

import pytest

from gisagent.daemon.published import RESULTS
from gisagent.health.xid_table import Cause
from gisagent.model.health import SLOWDOWN_BITS
from tests.daemon.metrics_page import METRICS
from tests.deploy.grafana import DASHBOARDS, layout, panels
from tests.deploy.tools import DEPLOY, passes
from tests.support import ROOT

each_dashboard = pytest.mark.parametrize("dashboard", DASHBOARDS.values(), ids=DASHBOARDS)
# What a query's unit must be, where it shows a metric as it is.
UNITS = {
    "_watts": "watt",
    "_celsius": "celsius",
    "_hertz": "hertz",
    "_bytes": "bytes",
    "_ratio": "percentunit",
    "_bytes_per_second": "Bps",
    "_flops_per_second": "flops",
}


def everywhere(value, key):
    if isinstance(value, dict):
        yield from ([value[key]] if key in value else [])
    for item in value.values() if isinstance(value, dict) else value:
        if isinstance(item, dict | list):
            yield from everywhere(item, key)


def variables(dashboard):
    return {variable["name"] for variable in dashboard["templating"]["list"]}


def through_the_models(dashboard):
    """The SDK reads it into its typed models, dropping what it does not know, and writes it."""
    from grafana_foundation_sdk.cog.encoder import JSONEncoder
    from grafana_foundation_sdk.cog.plugins import register_default_plugins
    from grafana_foundation_sdk.models.dashboard import Dashboard

    register_default_plugins()
    model = Dashboard.from_json(copy.deepcopy(dashboard))
    check_choices(model)
    # The SDK adds a placement to whatever has none.
    for control in (*model.links, *(model.annotations.list_val or ())):
        control.placement = None
    return json.loads(json.dumps(model, cls=JSONEncoder))


def check_choices(model):
    """The SDK does not itself check, on reading, that a choice is one of those allowed."""
    if isinstance(model, list):
        for item in model:
            check_choices(item)
    elif hasattr(model, "to_json"):
        for name, hint in vars(type(model)).get("__annotations__", {}).items():
            value, kinds = getattr(model, name), (hint, *typing.get_args(hint))
            for kind in kinds:
                if isinstance(kind, typing.ForwardRef | str):
                    words = getattr(kind, "__forward_arg__", kind)
                    kind = vars(sys.modules[type(model).__module__]).get(words)
                if isinstance(kind, enum.EnumMeta) and value is not None:
                    kind(value)
            check_choices(value)


@pytest.mark.rig
def test_the_committed_files_are_the_generators_output(tmp_path):
    passes(sys.executable, "-m", "deploy.grafana.generator", tmp_path, cwd=ROOT)
    made = {path.relative_to(tmp_path): path.read_text() for path in tmp_path.rglob("*.*")}
    folder = DEPLOY / "grafana/dashboards"
    kept = {path.relative_to(DEPLOY): path.read_text() for path in folder.iterdir()}
    stale = [str(path) for path in {*made, *kept} if made.get(path) != kept.get(path)]
    assert not stale, "run python -m deploy.grafana.generator"
    assert sorted(DASHBOARDS) == ["fleet", "job", "node", "stress", "usage"]


@pytest.mark.rig
@each_dashboard
def test_the_json_fits_the_sdks_models(dashboard):
    assert through_the_models(dashboard) == dashboard


@pytest.mark.rig
def test_the_models_notice_a_wrong_key_and_a_wrong_choice():
    text = json.dumps(DASHBOARDS["fleet"])
    misspelt = json.loads(text.replace('"graphMode"', '"graphmode"'))
    assert through_the_models(misspelt) != misspelt
    with pytest.raises(ValueError, match="sparkle"):
        through_the_models(
            json.loads(text.replace('"graphMode": "none"', '"graphMode": "sparkle"'))
        )


@each_dashboard
def test_it_imports_with_any_prometheus_and_without_the_rules(dashboard):
    sources = list(everywhere(dashboard, "datasource"))
    assert len(sources) > len(panels(dashboard))
    assert all(source == {"type": "prometheus", "uid": "${datasource}"} for source in sources)
    assert not {"id", "__inputs"} & dashboard.keys()
    queries = " ".join(everywhere(dashboard, "expr"))
    assert set(re.findall(r"[\w:]*gisagent_[\w:]+", queries)) <= METRICS.keys()
    assert not re.search(r"\bjob\s*=", queries)


@each_dashboard
def test_no_link_or_switch_is_hidden_in_a_menu(dashboard):
    assert dashboard["links"]
    assert "inControlsMenu" not in json.dumps(dashboard)


@each_dashboard
def test_every_panel_is_of_a_current_type_and_described(dashboard):
    for panel in panels(dashboard):
        assert panel["type"] in ("stat", "table", "timeseries", "state-timeline")
        assert panel["description"].endswith(".")
    for key in ("id", "title"):
        assert len({panel[key] for panel in panels(dashboard)}) == len(panels(dashboard))


@each_dashboard
def test_a_reading_is_shown_in_its_own_unit(dashboard):
    checked = 0
    for panel in panels(dashboard):
        for target in panel["targets"]:
            unit = panel["fieldConfig"]["defaults"].get("unit")
            if panel["type"] == "table":
                column = f"Value #{target['refId']}" if panel["targets"][1:] else "Value"
                title = layout(panel)["renameByName"].get(column)
                own = [
                    o for o in panel["fieldConfig"]["overrides"] if o["matcher"]["options"] == title
                ]
                unit = next(
                    (p["value"] for o in own for p in o["properties"] if p["id"] == "unit"), None
                )
            first = re.search(r"gisagent_\w+|$", target["expr"])[0]
            if not re.search(r" / | bool ", target["expr"]):
                for suffix in filter(first.endswith, UNITS):
                    assert unit == UNITS[suffix], panel["title"]
                    checked += 1
    assert checked


@each_dashboard
def test_panels_fill_their_rows_and_none_covers_another(dashboard):
    places = [item["gridPos"] for item in dashboard["panels"]]
    cells = [
        cell
        for p in places
        for cell in itertools.product(
            range(p["x"], p["x"] + p["w"]), range(p["y"], p["y"] + p["h"])
        )
    ]
    assert len(cells) == len(set(cells))
    assert all(sum(y == row for _, y in cells) == 24 for row in {y for _, y in cells})


@pytest.mark.parametrize("name", DASHBOARDS)
def test_it_links_to_the_others_by_their_own_variables(name):
    dashboard, pattern = DASHBOARDS[name], re.compile(r"/d/gisagent-(\w+)\?")
    assert dashboard["uid"] == f"gisagent-{name}"
    assert {pattern.match(link["url"])[1] for link in dashboard["links"]} == {*DASHBOARDS} - {name}
    links = [(url, panel) for panel in panels(dashboard) for url in everywhere(panel, "url")]
    assert links
    for url, panel in links:
        for variable, column in re.findall(r"var-(\w+)=\$\{__data\.fields\.(\w+)", url):
            assert variable in variables(DASHBOARDS[pattern.match(url)[1]])
            assert column in layout(panel)["renameByName"]


@pytest.mark.parametrize(
    ("name", "title", "values"),
    [("node", "Throttling", SLOWDOWN_BITS), ("stress", "Last verdicts", RESULTS)],
)
def test_every_value_that_the_daemon_serves_has_its_own_word(name, title, values):
    (panel,) = [panel for panel in panels(DASHBOARDS[name]) if panel["title"] == title]
    codes = dict(re.findall(r'="(\w+)"\} \* (\d+)', panel["targets"][0]["expr"]))
    assert codes.keys() == set(values)
    words = next(o for o in everywhere(panel["fieldConfig"], "options") if "1" in o)
    assert all(words[code]["text"] == value.replace("_", " ") for value, code in codes.items())


@pytest.mark.parametrize("name", ["fleet", "node"])
def test_every_cause_of_an_xid_has_a_colour(name):
    (panel,) = (panel for panel in panels(DASHBOARDS[name]) if panel["title"] == "XID errors")
    (column,) = (o for o in panel["fieldConfig"]["overrides"] if o["matcher"]["options"] == "Cause")
    ((words,),) = (p["value"] for p in column["properties"] if p["id"] == "mappings")
    assert words["options"].keys() == set(typing.get_args(Cause))
