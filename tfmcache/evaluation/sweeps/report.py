"""Writes the dashboard's panels as files, and as one Markdown page."""

from pathlib import Path
from typing import Any

import pandas as pd

from tfmcache.evaluation.reports import write_reports
from tfmcache.evaluation.sweeps.panels import SECTIONS, Panel


def _fitted(panel: Panel, table: pd.DataFrame) -> dict[str, Any] | None:
    """The panel's report for this table, or None if the sweep measured nothing for it."""
    report = panel.local
    rows = table[table.metric.isin(report.get("metrics") or [report["metric"]])].dropna(axis=1, how="all")
    if rows.empty or report.get("x", "metric") not in rows:
        return None
    if report["kind"] == "lines":
        return {"panel": next(axis for axis in ("stream", "config", "sweep") if axis in rows)} | report
    return report


def write_report(table: pd.DataFrame, name: str, folder: Path) -> Path:
    """Writes results.csv, a file per panel, and report.md, whose path it returns."""
    folder.mkdir(parents=True, exist_ok=True)
    table.to_csv(folder / "results.csv", index=False)
    table, page = table.assign(sweep=name), [f"# {name}\n", "Means over seeds, ± their standard deviation.\n"]
    for section, panels in SECTIONS.items():
        parts = []
        for panel in panels:
            if report := _fitted(panel, table):
                for path in write_reports(table, {f"{section.lower()}_{panel.name}": report}, folder):
                    is_table = path.suffix == ".md"
                    content = path.read_text(encoding="utf-8") if is_table else f"![]({path.name})\n"
                    parts += [f"### {panel.title}\n", content]
        page += [f"## {section}\n", *parts] if parts else []
    (folder / "report.md").write_text("\n".join(page), encoding="utf-8")
    return folder / "report.md"
