"""One file in a process of its own, so that its memory and its threads are apart from the others'."""

import importlib
import sys
import time
from pathlib import Path

from xnnlower.runtime.timing import seconds_taken

_BURST_SECONDS = 0.1


class Worker:
    """Lives in a `Child`."""

    def __init__(self, engine: str) -> None:
        self._engine = engine
        sys.modules["openvino_telemetry"] = None  # Importing OpenVINO would report its use over the network.
        self._module = importlib.import_module("xnnlower.stock.runtime" if engine == "executorch" else engine)

    def is_ready(self) -> bool:
        return True

    def load(self, path: Path, arrays: list, threads: int):
        """The milliseconds of loading, the megabytes of inference at its peak, and the output."""
        before, start = _megabytes("VmRSS"), time.perf_counter()
        self._run = _LOADERS[self._engine](self._module, path, arrays, threads)
        load_ms = 1e3 * (time.perf_counter() - start)
        # Resets the high-water mark, so that it is inference's and not loading's.
        Path("/proc/self/clear_refs").write_text("5")
        self._run()
        output = self._run()
        return load_ms, _megabytes("VmHWM") - before, output

    def seconds(self) -> float:
        self._run()
        burst = []
        while sum(burst) < _BURST_SECONDS:
            burst.append(seconds_taken(self._run))
        # Idle workers spin for a while, and would take a core from the next in turn.
        time.sleep(0.05)
        return sum(burst) / len(burst)


def _executorch(stock_runtime, path: Path, arrays: list, threads: int):
    stock_runtime.set_threads(threads)
    method, tensors = stock_runtime.load(path), [stock_runtime.torch.from_numpy(array) for array in arrays]
    return lambda: method(*tensors)[0].numpy()


def _onnxruntime(onnxruntime, path: Path, arrays: list, threads: int):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options)
    feed = {given.name: array for given, array in zip(session.get_inputs(), arrays, strict=True)}
    return lambda: session.run(None, feed)[0]


def _openvino(openvino, path: Path, arrays: list, threads: int):
    # It would compute in bfloat16 where the CPU has that.
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads}
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    return lambda: request.infer(arrays, share_inputs=True)[0]


def _litert(litert, path: Path, arrays: list, threads: int):
    runner = litert.Interpreter(str(path), num_threads=threads).get_signature_runner()
    given = zip(sorted(runner.get_input_details().items()), arrays, strict=True)
    feed = {name: array.astype(details["dtype"]) for (name, details), array in given}
    return lambda: next(iter(runner(**feed).values()))


_LOADERS = {
    "executorch": _executorch,
    "onnxruntime": _onnxruntime,
    "openvino": _openvino,
    "ai_edge_litert.interpreter": _litert,
}


def _megabytes(field: str) -> float:
    lines = dict(
        line.split(":") for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("Vm")
    )
    return int(lines[field].split()[0]) / 1024
