"""What every dashboard has: variables, links to the others, and rows of panels."""

from collections.abc import Mapping, Sequence

from grafana_foundation_sdk.builders import dashboard as build
from grafana_foundation_sdk.cog.builder import Builder
from grafana_foundation_sdk.models import dashboard as model

from deploy.grafana.generator.panels import DATASOURCE, Panel

Variable = Builder[model.VariableModel]
_DASHBOARDS = ("fleet", "node", "job", "usage", "stress")


def choice(name: str, label: str, text: str, options: Mapping[str, str]) -> Variable:
    """A fixed list of values by their text. The first is the default."""
    listed = [
        model.VariableOption(position == 0, shown, value)
        for position, (shown, value) in enumerate(options.items())
    ]
    variable = build.CustomVariable(name).label(label).description(text).allow_custom_value(False)
    variable.values(", ".join(f"{shown} : {value}" for shown, value in options.items()))
    return variable.options(listed).current(listed[0])


def lookup(
    name: str, label: str, text: str, query: str, *, many: bool = False
) -> build.QueryVariable:
    variable = build.QueryVariable(name).label(label).description(text).datasource(DATASOURCE)
    variable.query(query).definition(query).sort(model.VariableSort.NATURAL_ASC)
    if many:
        # Without its own value, All would put a thousand names into every query.
        variable.multi(True).include_all(True).all_value(".*")
        variable.current(model.VariableOption(True, ["All"], ["$__all"]))
    return variable.refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)


def nodes() -> Variable:
    query = "label_values(gisagent_build_info, instance)"
    return lookup("nodes", "Nodes", "Prometheus' instance label.", query, many=True)


def page(
    name: str,
    text: str,
    variables: Sequence[Variable],
    rows: Mapping[str, Sequence[Panel]],
    *,
    since: str,
    refresh: str = "1m",
    folded: Sequence[str] = (),
    marks: Sequence[build.AnnotationQuery] = (),
) -> model.Dashboard:
    """A row named "" has no heading; a ``folded`` one runs its queries only when opened."""
    dashboard = build.Dashboard(f"gisagent / {name.title()}").uid(f"gisagent-{name}")
    dashboard.description(text).tags(["gisagent", "gpu"]).time(f"now-{since}", "now").refresh(
        refresh
    )
    dashboard.tooltip(model.DashboardCursorSync.CROSSHAIR)
    source = build.DatasourceVariable("datasource").label("Data source").type("prometheus")
    dashboard.variables([source, *variables]).annotations(list(marks))
    for other in _DASHBOARDS:
        if other != name:
            link = build.DashboardLink(other.title()).type(model.DashboardLinkType.LINK)
            url = f"/d/gisagent-{other}?${{datasource:queryparam}}"
            dashboard.link(link.url(url).icon("dashboard").keep_time(True))
    for title, panels in rows.items():
        row = build.Row(title)
        for panel in panels if title in folded else ():
            row.with_panel(panel)
        if title:
            dashboard.with_row(row)
        for panel in () if title in folded else panels:
            dashboard.with_panel(panel)
    return _numbered(_with_controls_shown(dashboard.build()))


def _with_controls_shown(dashboard: model.Dashboard) -> model.Dashboard:
    """The SDK puts each link and annotation switch in a menu, and has no option not to."""
    for control in (*(dashboard.links or ()), *(dashboard.annotations.list_val or ())):
        control.placement = None  # type: ignore[assignment]
    return dashboard


def _numbered(dashboard: model.Dashboard) -> model.Dashboard:
    everything: list[model.Panel | model.RowPanel] = []
    for item in dashboard.panels or ():
        everything += [item, *(item.panels if isinstance(item, model.RowPanel) else ())]
    for number, item in enumerate(everything, 1):
        item.id_val = number
    return dashboard
