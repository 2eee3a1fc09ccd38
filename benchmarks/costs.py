"""Checks and fits the cost model's prices: to times on this CPU, or to counts of instructions on emulated Arm.

python -m benchmarks.costs [--target armv8.2] [--precision fp16] [--threads 2]

For each layer and lowering, it prints the model's and the measured cost, as shares of the direct node's. It ends with
the prices that fit best, for a row of backend/cpus.py.
"""

import argparse
import itertools
import statistics
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
from executorch.exir import to_edge_transform_and_lower
from scipy.optimize import nnls

from xnnlower import XnnpackPartitioner
from xnnlower.backend.cpus import Work
from xnnlower.backend.ir.graph import in_order
from xnnlower.backend.passes.choose.model import kernels_for
from xnnlower.backend.passes.choose.work import work_of
from xnnlower.backend.target import TARGET_NAMES, Target
from xnnlower.backend.tuning import measuring
from xnnlower.stock.emulator import CPUS, emulator
from xnnlower.stock.wrapping import as_program

# Input channels, output channels, kernel, stride and image size. Emulation is slow, so it takes only the small ones.
SMALL = [(3, 32, 7, 2, 64), (16, 64, 3, 1, 27), (64, 64, 3, 1, 20), (128, 32, 3, 1, 14), (32, 60, 3, 2, 28)]
LARGE = [(3, 64, 7, 2, 224), (64, 64, 3, 1, 56), (128, 128, 3, 1, 28), (256, 256, 3, 1, 14), (48, 64, 5, 1, 35)]
LARGE += [(3, 32, 3, 2, 224), (16, 64, 3, 1, 55), (48, 192, 3, 1, 13), (128, 32, 3, 1, 56), (64, 128, 3, 2, 56)]


class Reading(NamedTuple):
    """Of one lowering of one layer."""

    work: np.ndarray
    cost: float


class Counter:
    """A stopwatch that counts instructions."""

    machine = "emulator"

    def __init__(self, cpu):
        self._runner = emulator(cpu)

    def times(self, delegates, inputs, threads):
        programs = {name: as_program(delegate, inputs) for name, delegate in delegates.items()}
        return {name: self._runner.calls(pte, [inputs, inputs]).instructions[1] for name, pte in programs.items()}


def read(shape, target, precision, threads):
    """The kernels that the model has for this layer, and a reading of each of its lowerings."""
    inputs, outputs, kernel, stride, size = shape
    layer = torch.nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2)
    program = torch.export.export(layer, (torch.randn(1, inputs, size, size),))
    stopwatch, unit = (Counter(CPUS[target.cpu]), 1) if target.cpu in CPUS else (True, 1e6)
    measure, seen = measuring.measure, []

    def watched(candidates, *context):
        seen.append((candidates, measure(candidates, *context)))
        return seen[-1][1]

    with tempfile.TemporaryDirectory() as folder, mock.patch.object(measuring, "measure", watched):
        options = {"precision": precision, "tune": stopwatch, "tuning_cache": Path(folder, "tuning.json")}
        to_edge_transform_and_lower(
            program, partitioner=[XnnpackPartitioner(target=target.cpu, threads=threads, **options)]
        )
    candidates, costs = seen[0]
    kernels = kernels_for(candidates["direct"], target.row)[0]
    works = {name: [work_of(node, kernels.tiles, threads) for node in in_order([candidates[name]])] for name in costs}
    return kernels, {name: Reading(np.sum(works[name], axis=0), cost * unit) for name, cost in costs.items()}


def shares(layer, prices):
    """For each other lowering, its predicted and its measured share of the direct node's cost."""
    direct = layer["direct"]
    others = {name: each for name, each in layer.items() if name != "direct"}
    return {name: (x.work @ prices / (direct.work @ prices), x.cost / direct.cost) for name, x in others.items()}


def summary(layers, prices):
    errors = [abs(model / measured - 1) for layer in layers for model, measured in shares(layer, prices).values()]
    return f"off by {statistics.median(errors):.0%} at the median, and {max(errors):.0%} at most"


def fitted(layers):
    """The prices, none negative, with the least squared relative error."""
    rows = np.array([each.work / each.cost for layer in layers for each in layer.values()])
    scales = np.maximum(rows.max(axis=0), 1e-30)
    return nnls(rows / scales, np.ones(len(rows)))[0] / scales


def main():
    priced = [name for name in TARGET_NAMES if name != "any" and Target.of(name).row.kernels]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--target", choices=priced, default="host")
    parser.add_argument("--precision", choices=["fp32", "fp16"], default="fp32")
    parser.add_argument("--threads", type=int, default=1, help="on this CPU. Beyond one, layers are read on one too")
    arguments = parser.parse_args()
    target, layers = Target.of(arguments.target), []
    shapes, counts = (SMALL, {1}) if target.cpu in CPUS else (SMALL + LARGE, {1, arguments.threads})
    for shape, threads in itertools.product(shapes, counts):
        kernels, layer = read(shape, target, arguments.precision, threads)
        layers.append(layer)
        print("{} to {} channels, kernel {}, stride {}, size {}, {} threads".format(*shape, threads))
        for name, (model, measured) in shares(layer, kernels.prices).items():
            print(f"  {name:20} model {model:.2f}, measured {measured:.2f}")
    best = fitted(layers)
    print(f"The model is {summary(layers, kernels.prices)}. These prices would be {summary(layers, best)}:")
    print(Work(*(float(f"{price:.3g}") for price in best)))


if __name__ == "__main__":
    main()
