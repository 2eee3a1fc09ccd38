"""Whole applications beside the stock partitioner: latency, and the share of it that is spent outside delegates.

python -m benchmarks.applications [--models lraspp ...] [--output FOLDER]

Files stay in the folder. Delete one to have it made again.
"""

import argparse
import contextlib
import pickle
from pathlib import Path

import numpy as np
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner as StockPartitioner
from torch.utils import _pytree as pytree

from benchmarks.application_models import APPLICATIONS
from benchmarks.report import table
from xnnlower import XnnpackPartitioner
from xnnlower.pipeline.building import to_bytes, to_edge
from xnnlower.runtime.accuracy import relative_error
from xnnlower.runtime.timing import medians_in_turns
from xnnlower.serialization.program import DelegateCall
from xnnlower.serialization.pte import read_pte
from xnnlower.stock.process import StockProcess
from xnnlower.stock.tracing import trace
from xnnlower.support.errors import ToolError

PARTITIONERS = {
    "stock": StockPartitioner,
    "xnnlower": XnnpackPartitioner,
    "host": lambda: XnnpackPartitioner(target="host"),
}
_TOLERANCE = 1e-3


def prepare(name: str, folder: Path) -> None:
    """Each entrant's file, or the reason that it has none, and eager's results."""
    missing = [entrant for entrant in PARTITIONERS if not any(folder.glob(f"{entrant}.*"))]
    if not missing:
        return
    folder.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    model, programs, uses = APPLICATIONS[name]()
    for entrant in missing:
        try:
            (folder / f"{entrant}.pte").write_bytes(to_bytes(to_edge(programs, PARTITIONERS[entrant]())))
        except ToolError as error:
            (folder / f"{entrant}.failure").write_text(str(error))
    results = {
        label: [(method, _arrays(inputs), n, _arrays(getattr(model, method)(*inputs))) for method, inputs, n in calls]
        for label, calls in uses.items()
    }
    (folder / "uses").write_bytes(pickle.dumps(results))


def _arrays(tensors) -> list[np.ndarray]:
    return [tensor.numpy() for tensor in pytree.tree_leaves(tensors)]


def _difference(result: np.ndarray, expected: np.ndarray) -> float:
    """For indices, the share that differs. Classes that nearly tie can change places."""
    return relative_error(result, expected) if expected.dtype.kind == "f" else float(np.mean(result != expected))


def _problem(path: Path, calls: list) -> str | None:
    if not path.exists():
        return "does not lower"
    try:
        with StockProcess() as process:
            results = process.run_in_order(path, [(method, inputs) for method, inputs, *_ in calls], shares_memory=True)
    except ToolError:
        return "does not run"
    pairs = zip(pytree.tree_leaves(results), (y for *_, expected in calls for y in expected), strict=True)
    return None if all(_difference(*pair) < _TOLERANCE for pair in pairs) else "is wrong"


def share_outside(path: Path, calls: list) -> str:
    """From the runtime's own clock for each instruction."""
    inside = outside = delegates = 0
    for method, inputs, count, _ in calls:
        instructions = read_pte(path).methods[method].instructions
        with StockProcess() as process:
            steps = process.call("apply", trace, str(path.resolve()), None, method, inputs, 3)
        for position, step in steps.items():
            is_inside = isinstance(instructions[position], DelegateCall)
            inside += count * step.milliseconds * is_inside
            outside += count * step.milliseconds * (not is_inside)
            delegates += is_inside
    return f"{outside / (inside + outside):.1%} outside {delegates} delegate{'s' * (delegates != 1)}"


def measure(folder: Path, calls: list) -> list[str]:
    paths = {entrant: folder / f"{entrant}.pte" for entrant in PARTITIONERS}
    cells = {entrant: _problem(path, calls) for entrant, path in paths.items()}
    totals = {entrant: 0.0 for entrant, problem in cells.items() if not problem}
    for method, inputs, count, _ in calls:
        with contextlib.ExitStack() as stack:
            processes = {entrant: stack.enter_context(StockProcess()) for entrant in totals}
            for entrant, process in processes.items():
                process.run(paths[entrant], inputs, method)
            timers = {entrant: process.time_again for entrant, process in processes.items()}
            for entrant, milliseconds in medians_in_turns(timers, rounds=7, warmup=1).items():
                totals[entrant] += count * milliseconds
    for entrant, total in totals.items():
        ratio = f" ({totals['stock'] / total:.2f}x)" if "stock" in totals else ""
        cells[entrant] = f"{total:.1f}{ratio}, {share_outside(paths[entrant], calls)}"
    return list(cells.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=APPLICATIONS, default=list(APPLICATIONS))
    parser.add_argument("--output", type=Path, default=Path("build/benchmarks/applications"))
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)
    for name in arguments.models:
        prepare(name, arguments.output / name)
    lines = [
        [f"{name}, {label}", *measure(arguments.output / name, calls)]
        for name in arguments.models
        for label, calls in pickle.loads((arguments.output / name / "uses").read_bytes()).items()
    ]
    print(table(["Latency in ms, 1 thread", *PARTITIONERS], lines))


if __name__ == "__main__":
    main()
