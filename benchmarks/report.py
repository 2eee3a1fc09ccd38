"""The benchmark's figures as Markdown tables and a chart."""

import statistics
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

ENTRANTS = ["stock", "xnnlower", "tuned", "onnxruntime"]
_COSTS = {"load_ms": "Load, ms", "peak_mb": "Peak memory, MB", "file_mb": "File, MB", "lower_s": "Lowering, s"}


def _by_model(rows: list[dict], threads: int) -> dict[str, dict[str, dict]]:
    found: dict[str, dict[str, dict]] = {}
    for row in rows:
        if row["threads"] == threads:
            found.setdefault(row["model"], {})[row["entrant"]] = row
    return found


def _table(header: list[str], lines: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *lines])


def _speedup(entrants: dict[str, dict], name: str) -> float:
    return entrants["stock"]["ms"] / entrants[name]["ms"]


def tables(rows: list[dict]) -> str:
    parts = []
    for threads in sorted({row["threads"] for row in rows}):
        models, names = _by_model(rows, threads), [*ENTRANTS, "own runtime"]
        lines = [
            [
                model,
                *(f"{each[name]['ms']:.1f} ({_speedup(each, name):.2f}x)" if name in each else "" for name in names),
            ]
            for model, each in models.items()
        ]
        means = (statistics.geometric_mean(_speedup(each, name) for each in models.values()) for name in ENTRANTS)
        lines.append(["geometric mean", *(f"{mean:.2f}x" for mean in means), ""])
        parts.append(_table([f"Latency in ms, {threads} thread{'s' * (threads > 1)}", *names], lines))
    lines = [
        [model, *(" / ".join(f"{each[name][cost]:.0f}" for name in ENTRANTS) for cost in _COSTS)]
        for model, each in _by_model(rows, 1).items()
    ]
    return "\n\n".join([*parts, _table([" / ".join(ENTRANTS), *_COSTS.values()], lines)])


def chart(rows: list[dict], path: Path) -> None:
    models = _by_model(rows, 1)
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    axes = figure.subplots()
    for number, (name, color) in enumerate(zip(ENTRANTS, ["#9e9e9e", "#56b4e9", "#0072b2", "#e69f00"], strict=True)):
        heights = [_speedup(each, name) for each in models.values()]
        bars = axes.bar(np.arange(len(models)) + (number - 1.5) * 0.21, heights, 0.2, label=name, color=color)
        axes.bar_label(bars, fmt="%.1f", fontsize=8)
    axes.set_xticks(range(len(models)), list(models))
    axes.set_ylabel("Speed over stock, one thread")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(ENTRANTS), frameon=False)
    figure.savefig(path, metadata={"Date": None})
