"""Writes the dashboards' JSON. The Helm chart links to these files."""

import json
import sys
from pathlib import Path

from grafana_foundation_sdk.cog.encoder import JSONEncoder

from deploy.grafana.generator import fleet, job, node, stress, usage

DEPLOY = Path(__file__).parents[2]


def generate() -> dict[Path, str]:
    files = {}
    for dashboard in (fleet.build(), node.build(), job.build(), usage.build(), stress.build()):
        text = json.dumps(dashboard, cls=JSONEncoder, indent=1, sort_keys=True) + "\n"
        files[Path(f"grafana/dashboards/{dashboard.uid}.json")] = text
    return files


if __name__ == "__main__":
    root = Path(sys.argv[1]) if sys.argv[1:] else DEPLOY
    for path, content in generate().items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(content, "utf-8")
