"""The cost model beside what it stands for: times on this CPU, or counts of instructions on emulated Arm.

python -m benchmarks.costs [--target armv8.2] [--precision fp16]

For each layer and lowering, it prints the model's and the measured cost, as shares of the direct node's.
"""

import argparse
import functools
import statistics
import tempfile
from pathlib import Path

import torch
from executorch.exir import to_edge_transform_and_lower

from xnnlower import XnnpackPartitioner
from xnnlower.backend.passes.choose.model import CostModel
from xnnlower.backend.target import TARGET_NAMES, Target
from xnnlower.backend.tuning import measuring
from xnnlower.stock.emulator import CPUS, emulator
from xnnlower.stock.wrapping import as_program

# Input channels, output channels, kernel, stride and image size. They are small, since emulation is slow.
LAYERS = [(3, 32, 7, 2, 64), (16, 64, 3, 1, 27), (64, 64, 3, 1, 20), (128, 32, 3, 1, 14), (32, 64, 3, 2, 28)]


class Counter:
    """A stopwatch that counts instructions."""

    machine = "emulator"

    def __init__(self, cpu):
        self._runner = emulator(cpu)

    def times(self, delegates, inputs, threads):
        count = lambda delegate: self._runner.calls(as_program(delegate, inputs), [inputs, inputs]).instructions[1]  # noqa: E731
        return {name: count(delegate) for name, delegate in delegates.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--target", choices=TARGET_NAMES, default="host")
    parser.add_argument("--precision", choices=["fp32", "fp16"], default="fp32")
    arguments = parser.parse_args()
    model, errors, measure = CostModel(Target.of(arguments.target)), [], measuring.measure

    @functools.wraps(measure)
    def compared(candidates, *context):
        measured, predicted = measure(candidates, *context), model.timings("", lambda: candidates)
        for name in [name for name in measured if name != "direct"]:
            shares = predicted[name] / predicted["direct"], measured[name] / measured["direct"]
            errors.append(abs(shares[0] / shares[1] - 1))
            print(f"  {name:20} model {shares[0]:.2f}, measured {shares[1]:.2f}")
        return measured

    measuring.measure = compared
    stopwatch = Counter(CPUS[arguments.target]) if arguments.target in CPUS else True
    with tempfile.TemporaryDirectory() as folder:
        for inputs, outputs, kernel, stride, size in LAYERS:
            layer = torch.nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2)
            options = {"tune": stopwatch, "tuning_cache": Path(folder, "tuning.json"), "progress": print}
            program = torch.export.export(layer, (torch.randn(1, inputs, size, size),))
            to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner(**vars(arguments), **options)])
    print(f"The model is off by {statistics.median(errors):.0%} at the median, and {max(errors):.0%} at most.")


if __name__ == "__main__":
    main()
