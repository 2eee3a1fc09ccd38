"""Turns whatever the user calls a model into an exported program for each method, with its inputs."""

import contextlib
import copy
import dataclasses
import functools
import inspect
import os
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch
from torch import fx
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from xnnlower.backend.reading.bodies import all_nodes
from xnnlower.backend.reading.calls import arguments_of, location_of, name_of, target_of, tensors_of
from xnnlower.loading import model_files, programs
from xnnlower.loading.sizes import input_nodes, unbounded_inputs
from xnnlower.support.arrays import Inputs, read_arrays
from xnnlower.support.errors import ToolError, failing_as
from xnnlower.support.media import Media
from xnnlower.support.tensors import to_numpy, to_torch
from xnnlower.versions import require_supported_executorch

# The path of a .pt2, "module:function", "file.py:function", or what such a function returns: an ExportedProgram,
# (module, inputs), (module, args, kwargs), or a module alone if the inputs are given apart. A module's bound method
# may stand for the module, and a mapping of any of these by name is a model with several methods.
ModelSource = Any


@dataclasses.dataclass(frozen=True)
class Model:
    program: ExportedProgram
    samples: list[list[Any]]  # Each is flat, as the .pte takes it: arrays, and whatever was fixed at export.
    is_example: bool  # Whether the one sample is the program's own example.

    @property
    def arguments(self) -> list[Any]:
        return self.samples[0]


def load_programs(
    source: ModelSource, method: str | None, inputs: Inputs, notes: list[str], with_others: bool = False
) -> dict[str, ExportedProgram]:
    """All the methods, or the one that is named. `with_others` loads them all even then."""
    require_supported_executorch()
    is_named = isinstance(source, str | os.PathLike)
    with model_files.opened(source) if is_named else contextlib.nullcontext(source) as found:
        parts = _methods(found, method)
        given = for_each_method(inputs, parts, "--inputs")
        parts = _methods(found, None) if with_others and _has_methods(found) else parts
        exported = {name: _as_program(part, name, given.get(name)) for name, part in parts.items()}
    for program in exported.values():
        _reject_training_operators(program)
        _reject_merged_inputs(program, pytree.tree_leaves(program.example_inputs or ()))
        if unbounded := unbounded_inputs(program):
            notes.append(
                f"A dynamic axis of {', '.join(unbounded)} has no upper bound, so ExecuTorch takes the example's size "
                "as the largest. Export with Dim(max=...) to allow more."
            )
    return exported


def for_each_method(data: Any, methods: Collection[str], option: str) -> dict[str, Any]:
    """Data for a model with several methods says which it is for: as a mapping, or as METHOD=FILE."""
    if data is None or len(methods) == 1:
        return dict.fromkeys(methods, data)
    if isinstance(data, list | tuple) and all(isinstance(item, str) and "=" in item for item in data):
        pairs = [item.split("=", 1) for item in data]
        data = {name: [path for other, path in pairs if other == name] for name, _ in pairs}
    if not (isinstance(data, Mapping) and set(data) <= set(methods)):
        raise ToolError(
            f"the model has the methods {', '.join(methods)}; give {option} as METHOD=FILE, or use --method"
        )
    return {name: data.get(name) for name in methods}


def with_inputs(program: ExportedProgram, samples: list[list[Any]]) -> Model:
    """Without samples, the program's example is the one."""
    examples = pytree.tree_leaves(program.example_inputs or ())
    if not samples and len(examples) != len(input_nodes(program)):
        raise ToolError("the program was saved without its example inputs; give some with --inputs")
    is_example = not samples
    samples = samples or [[to_numpy(example) for example in examples]]
    if not all(programs.has_loadable_layout(tensor) for node in input_nodes(program) for tensor in tensors_of(node)):
        with failing_as("the example inputs are not contiguous, and exporting with contiguous ones failed"):
            program = programs.export_like(program, programs.flat_module(program), samples[0])
    return Model(program, samples, is_example)


def _has_methods(found: Any) -> bool:
    is_mapping = isinstance(found, Mapping) and bool(found)
    return is_mapping and not any(isinstance(part, torch.Tensor | Mapping) for part in found.values())


def _methods(found: Any, wanted: str | None) -> dict[str, Any]:
    if not _has_methods(found):
        return {wanted or "forward": found}
    if not all(isinstance(name, str) for name in found):
        raise ToolError("the names of methods must be strings")
    if wanted is not None and wanted not in found:
        raise ToolError(f"the model has no method {wanted}; it has {', '.join(found)}")
    return {name: part for name, part in found.items() if wanted in (None, name)}


def _as_module(found: Any, method: str) -> Any:
    """A shallow copy whose `forward` is the bound method, or the module's method of this name, if it has one."""
    if isinstance(found, torch.nn.Module) and method != "forward" and inspect.ismethod(getattr(found, method, None)):
        found = getattr(found, method)
    if not (inspect.ismethod(found) and isinstance(found.__self__, torch.nn.Module)):
        return found
    module = copy.copy(found.__self__)

    @functools.wraps(found)
    def forward(*args: Any, **kwargs: Any) -> Any:
        del module.forward  # The method may call the real one.
        try:
            return found.__func__(module, *args, **kwargs)
        finally:
            module.forward = forward

    module.forward = forward
    return module


def _reject_merged_inputs(program: ExportedProgram, examples: list[Any]) -> None:
    """Given one tensor for two inputs, torch.export writes a graph that reads only one of them."""
    for node, example in zip(input_nodes(program), examples, strict=False):
        if isinstance(example, torch.Tensor) and not node.users and sum(other is example for other in examples) > 1:
            raise ToolError(
                f"the program ignores its input {node.name}, since one tensor was the example for several inputs; "
                "export it again with a separate tensor for each"
            )


def _as_program(found: Any, method: str, inputs: Inputs) -> ExportedProgram:
    if isinstance(found, str | os.PathLike):
        with model_files.opened(found) as inner:
            return _as_program(inner, method, inputs)
    is_call = isinstance(found, list | tuple) and found
    found = (_as_module(found[0], method), *found[1:]) if is_call else _as_module(found, method)
    match found:
        case ExportedProgram():
            return found
        case torch.nn.Module() if inputs is not None:
            return _export(found, *_as_call(inputs))
        case torch.nn.Module():
            raise ToolError("the module comes without inputs; return (module, inputs), or give them with --inputs")
        case (torch.nn.Module() as module, Mapping() as kwargs):
            return _export(module, (), dict(kwargs))
        case (torch.nn.Module() as module, args):
            return _export(module, _as_tuple(args), {})
        case (torch.nn.Module() as module, args, Mapping() as kwargs):
            return _export(module, _as_tuple(args), dict(kwargs))
    kind = "state dict" if isinstance(found, Mapping) else type(found).__name__
    raise ToolError(f"a model must be an exported program, (module, inputs) or (module, args, kwargs), not a {kind}")


def _as_tuple(args: Any) -> tuple[Any, ...]:
    return tuple(args) if isinstance(args, list | tuple) else (args,)


def _as_call(inputs: Inputs) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """With no example to go by, arrays keep their dtypes, but for numpy's default float64."""
    arrays = read_arrays(inputs)
    args, kwargs = [], {}
    for name, array in arrays:
        if isinstance(array, Media):
            raise ToolError(f"only an example input says how to read {array.path}; return (module, inputs)")
        tensor = to_torch(array.astype(np.float32) if array.dtype == np.float64 else array)
        if name and len(arrays) > 1:
            kwargs[name] = tensor
        else:
            args.append(tensor)
    return tuple(args), kwargs


def _export(module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ExportedProgram:
    if isinstance(module, torch.jit.ScriptModule):
        raise ToolError("the model is a TorchScript module, which torch.export can't take; give the original module")
    _reject_training_modules(module, "the model")
    args, kwargs = pytree.tree_map_only((torch.Tensor, np.ndarray), programs.fresh_input, (args, kwargs))
    with failing_as("torch.export failed"), torch.no_grad():
        return torch.export.export(module, args, kwargs)


def _reject_training_modules(module: torch.nn.Module, label: str) -> None:
    if isinstance(module, fx.GraphModule):
        return  # Its mode is in its operators, and its flag means nothing.
    if module.training:
        raise ToolError(f"{label} is in training mode; call .eval() on the model first")
    for name, child in module.named_children():
        _reject_training_modules(child, f"the model's submodule {name}" if label == "the model" else f"{label}.{name}")


def _reject_training_operators(program: ExportedProgram) -> None:
    for node in filter(_trains, all_nodes(program.graph_module)):
        path, line, _ = location_of(node)
        where = f"{name_of(node)} at {path}:{line}" if path else name_of(node)
        raise ToolError(f"the model was exported in training mode ({where}); call .eval() on it and export it again")


def _trains(node: fx.Node) -> bool:
    if target_of(node) is None:
        return False
    arguments = arguments_of(node)
    if arguments.get("dropout_p"):
        return True
    # Dropout with p=0 and batch norm without running statistics do the same in both modes.
    is_training = arguments.get("train") or arguments.get("training")
    changes_result = arguments.get("p", arguments.get("dropout", 1)) and arguments.get("running_mean", 1) is not None
    return bool(is_training and changes_result and "no_stats" not in name_of(node))
