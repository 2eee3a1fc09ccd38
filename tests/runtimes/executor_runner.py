"""Takes executor_runner's flags, runs the file on an emulated Cortex-A76, and logs 1 ns for each instruction."""

import argparse
from pathlib import Path

import numpy as np

from xnnlower.serialization.pte import read_pte
from xnnlower.stock.emulator import emulator

parser = argparse.ArgumentParser()
for flag in ("model_path", "inputs", "cpu_threads", "print_output", "num_executions"):
    parser.add_argument(f"--{flag}", required=True)
options = parser.parse_args()
pairs = zip(options.inputs.split(","), read_pte(options.model_path).methods["forward"].input_values, strict=True)
arrays = [np.frombuffer(Path(path).read_bytes(), value.dtype).reshape(value.sizes) for path, value in pairs]
counts = emulator("cortex-a76").calls(options.model_path, [arrays] * int(options.num_executions)).instructions
for number, count in enumerate(counts, 1):
    print(f"Iteration {number} of {len(counts)}: {count / 1e6:f} ms")
