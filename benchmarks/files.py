"""Each model's files, made when they are first asked for, and kept for later steps and runs."""

import copy
import functools
import json
import time
from pathlib import Path

import numpy as np
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner as StockPartitioner
from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower

from benchmarks import models
from xnnlower import XnnpackPartitioner

OPTIONS = {
    "xnnlower": {},
    "host": {"target": "host"},
    "arm": {"target": "armv8.2"},
    "arm fp16": {"target": "armv8.2", "precision": "fp16"},
}


class Files:
    def __init__(self, name: str, folder: Path) -> None:
        self.name, self.folder = name, folder / name
        self.folder.mkdir(parents=True, exist_ok=True)

    @functools.cached_property
    def _model(self):
        return models.build(self.name)

    @functools.cached_property
    def _program(self) -> torch.export.ExportedProgram:
        return torch.export.export(*self._model)

    def arrays(self) -> tuple[list[np.ndarray], np.ndarray]:
        """The inputs, and eager's output."""
        path = self.folder / "arrays.npz"
        if not path.exists():
            model, inputs = self._model
            np.savez(path, *(x.numpy() for x in (*inputs, model(*inputs))))
        *inputs, expected = np.load(path).values()
        return inputs, expected

    def get(self, kind: str) -> tuple[Path, float]:
        """The file, and the seconds that it took to make from the exported program."""
        suffix = kind if kind in ("onnx", "tflite") else "pte"
        path, record = self.folder / f"{kind}.{suffix}", self.folder / f"{kind}.json"
        if not (path.exists() and record.exists()):
            program, start = self._halved() if kind == "stock half" else self._program, time.perf_counter()
            if kind == "onnx":
                torch.onnx.export(program, f=path, external_data=False, verbose=False)
            elif kind == "tflite":
                import litert_torch  # Slow to import.

                litert_torch.convert(*self._model).export(str(path))
            else:
                config = EdgeCompileConfig(_check_ir_validity=False)
                edge = to_edge_transform_and_lower(
                    program, partitioner=[self._partitioner(kind)], compile_config=config
                )
                path.write_bytes(edge.to_executorch().buffer)
            record.write_text(json.dumps(time.perf_counter() - start))
        return path, json.loads(record.read_text())

    def _halved(self) -> torch.export.ExportedProgram:
        model, inputs = self._model
        return torch.export.export(
            copy.deepcopy(model).half(), tuple(x.half() if x.is_floating_point() else x for x in inputs)
        )

    def _partitioner(self, kind: str):
        return StockPartitioner() if kind.startswith("stock") else XnnpackPartitioner(**OPTIONS[kind])
