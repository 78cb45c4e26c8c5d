"""The ratios as a picture for the docs."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from bench.comparison import Comparison
from bench.rig import PGBOUNCER

PANELS = [
    ("cpu", PGBOUNCER, "CPU, to PgBouncer's\n(less is better)"),
    ("throughput", PGBOUNCER, "Throughput, to PgBouncer's\n(more is better)"),
]
# Text stays text, and the same figures give the same file.
STYLE = {"svg.fonttype": "none", "svg.hashsalt": "pgguard", "font.size": 9}
LONGEST_BAR = 4.0


def draw(comparisons: list[Comparison], path: Path) -> None:
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(10, 1.3 + 0.3 * len(comparisons)), layout="constrained")
        figure.suptitle("pgguard as a ratio: median and range of paired rounds")
        titles = [each.title for each in comparisons]
        panels = figure.subplots(1, len(PANELS), sharey=True)
        for axes, (measure, base, heading) in zip(panels, PANELS, strict=True):
            ratios = [each.ratio(measure, base) for each in comparisons]
            # One far-off workload would flatten the rest, so its bar runs off the edge.
            edge = 1.15 * min(LONGEST_BAR, max(1, *(ratio.most for ratio in ratios)))
            axes.barh(titles, [ratio.median for ratio in ratios], height=0.65, color="#8fb8de")
            for row, ratio in enumerate(ratios):
                axes.plot([ratio.least, ratio.most], [row, row], color="#1f3b57", linewidth=1)
                axes.text(
                    1.02,
                    row,
                    f"{ratio.median:.2f}",
                    va="center",
                    transform=axes.get_yaxis_transform(),
                )
            axes.axvline(1, color="#555555", linestyle="--", linewidth=0.8)
            axes.set(title=heading, xlim=(0, edge))
            axes.spines[["top", "right"]].set_visible(False)
        panels[0].invert_yaxis()
        figure.savefig(path, metadata={"Date": None, "Creator": None})
