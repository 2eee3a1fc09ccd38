"""The benchmark's figures as Markdown tables. Each step's figures map a model to a row for each entrant."""

import statistics

ARM_ENTRANTS = ["stock", "stock half", "arm", "arm fp16"]
_OURS, _PEERS = ("xnnlower", "host"), ("onnxruntime", "openvino", "litert")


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


def _against_peers(values: dict[str, dict[str, float]], ours: list[str]) -> str:
    rivals = {**{peer: [peer] for peer in _PEERS}, "the fastest of them": _PEERS}
    lines = []
    for name in ours:
        ratios = (
            {
                model: min(times) / each[name]
                for model, each in values.items()
                if (times := [each[x] for x in peers if x in each])
            }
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
        ours = [name for name in _OURS if all(name in each for each in values.values())]
        parts += [_against_stock(title, values, ["stock", *ours, *_PEERS]), _against_peers(values, ours)]
    if arm:
        parts.append(
            _against_stock("Millions of instructions, emulated Cortex-A76", _values(arm, "millions"), ARM_ENTRANTS)
        )
        parts.append(_side_by_side(arm, ARM_ENTRANTS, {"error": "Largest difference over largest value"}, ".0e"))
    if time:
        columns = {"load_ms": "Load, ms", "peak_mb": "Peak in inference, MB"}
        parts.append(_side_by_side(time, ["stock", "host", *_PEERS], columns, ".0f", threads=1))
    if lower:
        columns = {
            "heap_mb": "Peak at load, heap, MB",
            "mmap_mb": "The same, mmap",
            "file_mb": "File, MB",
            "lower_s": "Lowering, s",
        }
        parts.append(_side_by_side(lower, ["stock", "host"], columns, ".0f"))
    return "\n\n".join(parts)
