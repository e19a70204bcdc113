"""Tables, whose rows link to the other dashboards."""

from collections.abc import Sequence
from dataclasses import dataclass

from grafana_foundation_sdk.builders import common
from grafana_foundation_sdk.builders import table as table_panel
from grafana_foundation_sdk.models import common as kinds
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

from deploy.grafana.generator.panels import Panel, described, query
from deploy.grafana.generator.style import TEXT, Style


@dataclass(frozen=True)
class Link:
    title: str
    dashboard: str
    # The other dashboard's variables, each with the label that fills it.
    variables: tuple[tuple[str, str], ...]

    @property
    def url(self) -> str:
        filled = (
            f"var-{name}=${{__data.fields.{by}:percentencode}}" for name, by in self.variables
        )
        kept = "${datasource:queryparam}&${__url_time_range}"
        return f"/d/gisagent-{self.dashboard}?{'&'.join(filled)}&{kept}"


@dataclass(frozen=True)
class Label:
    """A column that shows a label of the table's first query."""

    title: str
    name: str
    style: Style = TEXT
    link: Link | None = None
    width: int | None = None


@dataclass(frozen=True)
class Value:
    """A column that shows a query's values. Grafana merges the rows whose labels agree."""

    title: str
    expr: str
    style: Style


TO_NODE = Link("Open this node", "node", (("node", "instance"),))
TO_CARD = Link("Open this card", "node", (("node", "instance"), ("card", "uuid")))
NODE = Label("Node", "instance", link=TO_NODE)
BUS_ID = Label("PCI", "bus_id", link=TO_CARD, width=120)
MODEL = Label("Model", "name")
UUID = Label("UUID", "uuid")
PROBLEM = (
    Label("Problem", "reason"),
    Label("XID", "xid", width=70),
    Label("Action", "action"),
)
JOB = Label("Job", "job_id", link=Link("Open this job", "job", (("job", "job_id"),)))


def table(
    title: str,
    text: str,
    columns: Sequence[Label | Value],
    *,
    rows: str | None = None,
    size: tuple[int, int] = (24, 8),
    sort: str | None = None,
    empty: str = "-",
) -> Panel:
    """``rows`` is a first query that gives only labels. ``sort`` names a column; ``-`` reverses."""
    panel: table_panel.Panel = described(table_panel.Panel(), title, text, size, empty)
    exprs = [*([rows] if rows else []), *(c.expr for c in columns if isinstance(c, Value))]
    for position, expr in enumerate(exprs):
        panel.with_target(query(position, expr).instant().format(PromQueryFormat.TABLE))
    values = [f"Value #{chr(ord('A') + n)}" for n in range(len(exprs))] if exprs[1:] else ["Value"]
    hidden = ["Time", *([values.pop(0)] if rows else [])]
    fields = {c.name if isinstance(c, Label) else values.pop(0): c for c in columns}
    layout = {
        "excludeByName": dict.fromkeys(hidden, True),
        "indexByName": {name: position for position, name in enumerate(fields)},
        "renameByName": {name: column.title for name, column in fields.items()},
    }
    panel.with_transformation(model.DataTransformerConfig("merge", options={}))
    panel.with_transformation(model.DataTransformerConfig("organize", options=layout))
    for column in columns:
        if properties := _properties(column):
            panel.override_by_name(column.title, properties)
    if sort:
        order = common.TableSortByFieldState().display_name(sort.removeprefix("-"))
        panel.sort_by([order.desc(sort.startswith("-"))])
    return panel.cell_height(kinds.TableCellHeight.SM).filterable(True).min_width(90)


def _properties(column: Label | Value) -> list[model.DynamicConfigValue]:
    style = column.style
    settings: dict[str, object] = {"mappings": style.mappings or None}
    if isinstance(column, Value):
        settings |= {"unit": style.unit, "decimals": style.decimals}
    else:
        link = column.link and [{"title": column.link.title, "url": column.link.url}]
        settings |= {"links": link, "custom.width": column.width}
    if style.limits or style.steps or style.words:
        cell = (
            kinds.TableBarGaugeCellOptions(kinds.BarGaugeDisplayMode.BASIC)
            if style.limits
            else kinds.TableColorTextCellOptions()
        )
        settings |= {
            "color": model.FieldColor(model.FieldColorModeId.THRESHOLDS),
            "thresholds": model.ThresholdsConfig(model.ThresholdsMode.ABSOLUTE, style.thresholds),
            "custom.cellOptions": cell,
        }
    if style.limits:
        settings |= {"min": style.limits[0], "max": style.limits[1]}
    return [model.DynamicConfigValue(*pair) for pair in settings.items() if pair[1] is not None]
