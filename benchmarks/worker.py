"""One file in a process of its own, so that its memory and its threads are apart from the others'."""

import time
from pathlib import Path

import torch

from xnnlower import runtime
from xnnlower.runtime.timing import seconds_taken
from xnnlower.stock import runtime as stock_runtime

_BURST_SECONDS = 0.1


class Worker:
    """Lives in a `Child`."""

    def load(self, engine: str, path: Path, arrays: list, threads: int):
        """The milliseconds of loading, the megabytes of inference at its peak, and the output."""
        if engine == "executorch":
            stock_runtime.set_threads(threads)
        if engine == "onnxruntime":
            import onnxruntime  # noqa: F401  (the import is no part of loading)
        before, start = _megabytes("VmRSS"), time.perf_counter()
        self._run = _loaded(engine, path, arrays, threads)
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


def _loaded(engine: str, path: Path, arrays: list, threads: int):
    if engine == "onnxruntime":
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        session = onnxruntime.InferenceSession(path, options)
        feed = {given.name: array for given, array in zip(session.get_inputs(), arrays, strict=True)}
        return lambda: session.run(None, feed)[0]
    if engine == "xnnlower":
        model = runtime.load(path, threads=threads)
        return lambda: model(*arrays)[0]
    method, tensors = stock_runtime.load(path), [torch.from_numpy(array) for array in arrays]
    return lambda: method(*tensors)[0].numpy()


def _megabytes(field: str) -> float:
    lines = dict(
        line.split(":") for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("Vm")
    )
    return int(lines[field].split()[0]) / 1024
