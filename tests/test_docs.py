"""The manual's commands run, its links lead somewhere, and its tables are current."""

import re
import shlex
import subprocess
import sys

import pytest

from gisagent.diagnose.checks import CHECKS
from gisagent.settings import ROWS
from gisagent.stress.worker.builtin.units import UNITS
from tests.support import ROOT, check_golden

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def commands(page):
    blocks = re.findall(r"(?ms)^```console\n(.*?)^```", page.read_text())
    return [line for block in blocks for line in re.findall(r"(?m)^\$ ((?:.*\\\n)*.*)", block)]


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)], ids=lambda p: p.name)
@pytest.mark.torch
def test_the_documented_commands_run(node, page):
    program = f'gisagent() {{ {shlex.quote(sys.executable)} -m gisagent "$@"; }}'
    script = "\n".join(["set -ex", program, *commands(page)])
    done = subprocess.run(["bash", "-c", script], cwd=node.folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings_that_exist(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", path.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []


def check_table(name, mark, table):
    page = ROOT / "docs" / name
    before, _, rest = page.read_text().partition(f"<!-- {mark} -->\n")
    check_golden(page, f"{before}<!-- {mark} -->\n\n{table}\n{rest[rest.index('<!-- end -->') :]}")


def test_the_table_of_settings_is_current():
    rows = "".join(f"| `{name}` | {row.metadata['help']} |\n" for name, row in ROWS.items())
    check_table("settings.md", "settings", f"| Setting | Meaning (default) |\n|---|---|\n{rows}")


def test_every_field_case_has_a_test():
    listed = set(re.findall(r"(?m)^\| ([A-Z][0-9]+) \|", (ROOT / "docs/cases.md").read_text()))
    sources = "".join(path.read_text() for path in (ROOT / "tests").rglob("test_*.py"))
    marks = " ".join(re.findall(r"mark\.case\((.*?)\)", sources))
    assert listed == set(re.findall(r"[A-Z][0-9]+", marks))


def test_the_table_of_units_is_current():
    rows = "".join(
        f"| `{unit.name}` | {unit.work} | {'.'.join(unit.module.removeprefix('sm_'))} |\n"
        for unit in UNITS.values()
    )
    check_table("engine.md", "units", f"| Unit | Work | From capability |\n|---|---|---|\n{rows}")


def test_the_table_of_diags_checks_is_current():
    rows = "".join(f"| `{check.name}` | {check.level} | {check.help} |\n" for check in CHECKS)
    check_table("diag.md", "checks", f"| Check | From level | Tests |\n|---|---|---|\n{rows}")
