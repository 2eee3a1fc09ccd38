"""A plan as JSON: the precision of each part, and what else decides the quantized model's numbers."""

from __future__ import annotations

import dataclasses
import difflib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from xnnlower.quantization.graph.parts import PRECISIONS, Part
from xnnlower.support.errors import ToolError
from xnnlower.support.files import FilePath

VERSION = 1
REFINEMENTS = ("ranges", "bias", "equalize", "smooth", "rounding")
_KNOWN = sorted({precision for each in PRECISIONS.values() for precision in each})


@dataclasses.dataclass(frozen=True)
class Plan:
    target: str
    refine: list[str]
    holds_out: bool  # Whether some of the calibration samples only judge the result.
    calibration: dict[str, str]  # For each method that had samples, their digest.
    methods: dict[str, dict[str, str]]  # For each method, the precision of each part.

    def as_json(self) -> dict[str, Any]:
        return {"version": VERSION, **dataclasses.asdict(self)}

    @staticmethod
    def read(source: FilePath | Mapping[str, Any]) -> Plan:
        label = "the plan" if isinstance(source, Mapping) else f"the plan {source}"
        try:
            data = source if isinstance(source, Mapping) else json.loads(Path(source).read_bytes())
        except OSError as error:
            raise ToolError(f"can't read {label}: {error.strerror}") from error
        except ValueError as error:
            raise ToolError(f"{label} is not JSON: {error}") from error
        if not isinstance(data, Mapping) or not isinstance(data.get("version"), int):
            raise ToolError(f"{label} has no version, so it is not one that --save-plan wrote")
        if data["version"] != VERSION:
            raise ToolError(f"{label} has version {data['version']}, and this xnnlower reads version {VERSION}")
        shapes = {"target": str, "refine": list, "holds_out": bool, "calibration": dict, "methods": dict}
        for name, shape in shapes.items():
            if not isinstance(data.get(name), shape):
                raise ToolError(f'{label} needs "{name}", as a {shape.__name__}')
        plan = Plan(**{name: data[name] for name in shapes})
        checked_refinements(plan.refine)
        for method, layers in plan.methods.items():
            if not isinstance(layers, dict):
                raise ToolError(f"in {label}, the method {method} must map each layer to its precision")
            for name, precision in layers.items():
                if precision not in _KNOWN:
                    raise ToolError(f"in {label}, {name} has {precision!r}, which is none of {', '.join(_KNOWN)}")
        return plan

    def check_method(self, method: str, has_data: bool) -> None:
        if method not in self.methods:
            raise ToolError(f"the plan has no method {method}; it has {', '.join(self.methods) or 'none'}")
        if method in self.calibration and not has_data:
            raise ToolError("the plan was made with calibration data; give the same with --calibration")

    def precisions(self, method: str, parts: Sequence[Part]) -> dict[Part, str]:
        """A part that the plan leaves out stays float32."""
        layers, names = self.methods[method], [part.name for part in parts]
        for name in layers.keys() - set(names):
            hint = "".join(f"; did you mean {close}?" for close in difflib.get_close_matches(name, names, 1))
            raise ToolError(f"the plan names {name}, which the model does not have{hint}")
        return {part: layers.get(part.name, "float32") for part in parts}


def checked_refinements(names: str | Sequence[str]) -> list[str]:
    names = [names] if isinstance(names, str) else list(names)
    for name in names:
        if name not in (*REFINEMENTS, "all"):
            raise ToolError(f"refine takes {', '.join(REFINEMENTS)} or all, not {name!r}")
    return [name for name in REFINEMENTS if name in names or "all" in names]
