"""Saves the panels as a wandb workspace: python -m tfmcache.evaluation.sweeps.dashboard ENTITY [PROJECT]"""

import argparse
import sys
from typing import Any

from tfmcache.evaluation.sweeps.panels import SECTIONS, Panel


def _chart(panel: Panel) -> Any:
    import wandb_workspaces.reports.v2 as charts

    keys: list[Any] = panel.keys
    match panel.chart:
        case "bars":
            return charts.BarPlot(title=panel.title, metrics=keys)
        case "lines":
            return charts.LinePlot(title=panel.title, x=panel.x, y=keys, log_x=panel.x != "step")
        case "scatter":
            return charts.ScatterPlot(title=panel.title, x=charts.Config(panel.x), y=keys[0], log_x=True)
        case "table":
            return charts.WeavePanelSummaryTable(table_name=keys[0])
        case "picture":
            return charts.MediaBrowser(title=panel.title, media_keys=keys)


def build_workspace(entity: str, project: str) -> Any:
    """Needs no server until it is saved."""
    from wandb_workspaces.workspaces import Section, Workspace

    sections = [
        Section(name=name, panels=[_chart(panel) for panel in panels], is_open=True)
        for name, panels in SECTIONS.items()
    ]
    return Workspace(entity=entity, project=project, name="tfmcache sweeps", sections=sections)


def main() -> None:
    parser = argparse.ArgumentParser(description="Save the sweeps' dashboard as a view of a wandb project.")
    parser.add_argument("entity", help="your wandb user or team")
    parser.add_argument("project", nargs="?", default="tfmcache")
    options = parser.parse_args()
    try:
        workspace = build_workspace(options.entity, options.project)
    except ModuleNotFoundError as error:
        sys.exit(f"error: the dashboard needs {error.name}: install the extra tfmcache[dashboard]")
    workspace.save()


if __name__ == "__main__":
    main()
