"""The benchmark's figures as Markdown tables and a chart. Each step's figures map a model to a row for each entrant."""

import statistics
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

ARM_ENTRANTS = ["stock", "stock half", "arm", "arm fp16"]
_COLORS = {
    "xnnlower": "#9ecae9",
    "host": "#56b4e9",
    "tuned": "#0072b2",
    "onnxruntime": "#e69f00",
    "openvino": "#d55e00",
}
_PEERS = ("onnxruntime", "openvino")


def _values(figures: dict, field: str, threads: int | None = None) -> dict[str, dict[str, float]]:
    """Model -> entrant -> value."""
    return {
        model: {row["entrant"]: row[field] for row in rows if field in row and row.get("threads") == threads}
        for model, rows in figures.items()
    }


def table(header: list[str], lines: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *lines])


def _summary(ratios: dict[str, float], total: int) -> tuple[str, str]:
    if not ratios:
        return "", ""
    worst = min(ratios, key=ratios.__getitem__)
    scope = f" ({len(ratios)} of {total})" if len(ratios) < total else ""
    return f"{statistics.geometric_mean(ratios.values()):.2f}x{scope}", f"{ratios[worst]:.2f}x ({worst})"


def _against_stock(title: str, values: dict[str, dict[str, float]], names: list[str]) -> str:
    ratios = {
        name: {model: each["stock"] / each[name] for model, each in values.items() if {"stock", name} <= each.keys()}
        for name in names
    }
    lines = [
        [
            model,
            *(f"{each[name]:.1f} ({ratios[name][model]:.2f}x)" if model in ratios[name] else "fails" for name in names),
        ]
        for model, each in values.items()
    ]
    means, worsts = zip(*(_summary(ratios[name], len(values)) for name in names), strict=True)
    return table([title, *names], [*lines, ["geometric mean", *means], ["worst", "", *worsts[1:]]])


def _against_peers(values: dict[str, dict[str, float]]) -> str:
    rivals = {**{peer: [peer] for peer in _PEERS}, "the faster of them": _PEERS}
    lines = []
    for name in ("xnnlower", "host", "tuned"):
        ratios = (
            {model: min(map(each.get, peers)) / each[name] for model, each in values.items()}
            for peers in rivals.values()
        )
        lines.append([name, *(", worst ".join(_summary(each, len(values))) for each in ratios)])
    return table(["Speed over", *rivals], lines)


def _side_by_side(
    figures: dict, names: list[str], columns: dict[str, str], style: str, threads: int | None = None
) -> str:
    values = [_values(figures, field, threads) for field in columns]
    lines = [
        [
            model,
            *(
                " / ".join(format(each[model][name], style) if name in each[model] else "-" for name in names)
                for each in values
            ),
        ]
        for model in figures
    ]
    return table([" / ".join(names), *columns.values()], lines)


def tables(lower: dict, arm: dict, time: dict) -> str:
    parts = []
    for threads in sorted({row["threads"] for rows in time.values() for row in rows}):
        values, title = _values(time, "ms", threads), f"Latency in ms, {threads} thread{'s' * (threads > 1)}"
        parts += [_against_stock(title, values, ["stock", *_COLORS]), _against_peers(values)]
    if arm:
        parts.append(
            _against_stock("Millions of instructions, emulated Cortex-A76", _values(arm, "millions"), ARM_ENTRANTS)
        )
        parts.append(_side_by_side(arm, ARM_ENTRANTS, {"error": "Largest difference over largest value"}, ".0e"))
    if time:
        columns = {"load_ms": "Load, ms", "peak_mb": "Peak in inference, MB"}
        parts.append(_side_by_side(time, ["stock", "xnnlower", "tuned", *_PEERS], columns, ".0f", threads=1))
    if lower:
        columns = {
            "heap_mb": "Peak at load, heap, MB",
            "mmap_mb": "The same, mmap",
            "file_mb": "File, MB",
            "lower_s": "Lowering, s",
        }
        parts.append(_side_by_side(lower, ["stock", "xnnlower"], columns, ".0f"))
    return "\n\n".join(parts)


def chart(time: dict, path: Path) -> None:
    models = _values(time, "ms", 1)
    figure = Figure(figsize=(10, 4.4), layout="constrained")
    axes = figure.subplots()
    for number, (name, color) in enumerate(_COLORS.items()):
        heights = [each["stock"] / each[name] for each in models.values()]
        axes.bar(np.arange(len(models)) + (number - 2) * 0.17, heights, 0.16, label=name, color=color)
    axes.axhline(1, color="#555555", linewidth=0.8)
    axes.set_xticks(range(len(models)), list(models), rotation=35, ha="right")
    axes.set_ylabel("Speed over stock, one thread")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(_COLORS), frameon=False)
    figure.savefig(path, metadata={"Date": None})
