"""Edits a program between ExecuTorch's emitter and its serializer: its state's first values, and its weights' files."""

import dataclasses
import hashlib
from collections.abc import Iterable, Iterator, Mapping

from executorch.exir import ExecutorchBackendConfig, ExecutorchProgramManager, schema
from executorch.exir._serialize._cord import Cord
from executorch.exir._serialize._named_data_store import NamedDataStore
from executorch.exir._serialize._serialize import serialize_for_executorch
from executorch.exir._serialize.data_serializer import DataPayload
from executorch.exir.tensor_layout import TensorLayout
from executorch.extension.flat_tensor.serialize.serialize import FlatTensorSerializer
from torch import Tensor

from xnnlower.backend.ir.weights import raw_bytes
from xnnlower.stock.views import added, place_views

_ALIGNMENT = 16
_MOST_ZEROS_STORED = 4096  # Bytes. Clearing a buffer takes some room too.


def serialized(
    manager: ExecutorchProgramManager, state: Mapping[str, Tensor], tags: Mapping[bytes, str] | None, shares: bool
) -> tuple[bytes, dict[str, bytes]]:
    """The .pte, and the .ptd file of each tag.

    `state` has the first value of each buffer that a method writes. `tags` has the file of each constant outside the
    delegates that has one, by its bytes. Without it, all weights stay in the .pte, the delegates' tagged ones too.
    `shares` is whether the methods were planned to have their buffers in the same memory.
    """
    program, named, store = manager.executorch_program, manager._named_data, NamedDataStore()
    for tag, entries in [(None, named.pte_data), *named.external_data.items()]:
        for key, entry in entries.items():
            store.add_named_data(key, named.buffers[entry.buffer_index], entry.alignment, None if tags is None else tag)
    for plan in program.execution_plan:
        place_views(plan)
        _drop_unused_tensors(plan)
    _place_constants(program, tags or {}, store)
    stored = {b"": 0}  # Loading copies these into the buffers. ExecuTorch itself would store them for each method.
    for plans in [program.execution_plan] if shares else [[plan] for plan in program.execution_plan]:
        _initialize(plans, state, stored)
    first_values = list(map(schema.Buffer, stored))
    output = dataclasses.replace(manager._emitter_output, mutable_data=first_values if first_values[1:] else None)
    pte, data = serialize_for_executorch(
        output, ExecutorchBackendConfig(), FlatTensorSerializer(), store.get_named_data_store_output()
    )
    return bytes(pte), {tag: bytes(file) for tag, file in data.items()}


def merged_data(files: Iterable[bytes]) -> bytes:
    store, serializer = NamedDataStore(), FlatTensorSerializer()
    for file in files:
        payload = serializer.deserialize(Cord(file))
        for key, entry in payload.named_data.items():
            store.add_named_data(key, payload.buffers[entry.buffer_index], _ALIGNMENT, None, entry.tensor_layout)
    return bytes(serializer.serialize(DataPayload(store.buffers, store.pte_data)))


def stored_bytes(tensor: Tensor, dim_order: Iterable[int]) -> bytes:
    return raw_bytes(tensor.detach().permute(list(dim_order))) if tensor.numel() else b""


def _tensors(plan: schema.ExecutionPlan) -> Iterator[schema.Tensor]:
    return (value.val for value in plan.values if isinstance(value.val, schema.Tensor))


def _drop_unused_tensors(plan: schema.ExecutionPlan) -> None:
    """Each method of a module gets all of the module's buffers."""
    used = {*plan.inputs, *plan.outputs}
    for instruction in plan.chains[0].instructions:
        match instruction.instr_args:
            case schema.KernelCall(args=arguments) | schema.DelegateCall(args=arguments):
                used.update(arguments)
            case other:
                used.update(dataclasses.astuple(other))
    for value in plan.values:
        if isinstance(value.val, schema.TensorList | schema.OptionalTensorList):
            used.update(value.val.items)
    for index, value in enumerate(plan.values):
        if index not in used and isinstance(value.val, schema.Tensor):
            value.val = schema.Null()


def _place_constants(program: schema.Program, tags: Mapping[bytes, str], store: NamedDataStore) -> None:
    """ExecuTorch's own keys are the weights' names, under which one method's weight would replace another's."""
    kept = set()
    for tensor in (each for plan in program.execution_plan for each in _tensors(plan) if each.data_buffer_idx):
        data = program.constant_buffer[tensor.data_buffer_idx].storage
        if tags and data and data in tags:
            layout = TensorLayout(tensor.scalar_type, tensor.sizes, tensor.dim_order)
            key = hashlib.sha256(hashlib.sha256(data).digest() + repr(layout).encode()).hexdigest()[:32]
            store.add_named_data(key, data, _ALIGNMENT, tags[data], layout)
            tensor.data_buffer_idx = 0
            tensor.extra_tensor_info = schema.ExtraTensorInfo(0, key, schema.TensorDataLocation.EXTERNAL)
        else:
            kept.add(tensor.data_buffer_idx)
    program.constant_buffer = [
        buffer if index in kept else schema.Buffer(b"") for index, buffer in enumerate(program.constant_buffer)
    ]


def _initialize(plans: list[schema.ExecutionPlan], state: Mapping[str, Tensor], stored: dict[bytes, int]) -> None:
    """For methods that have the same memory for their buffers."""
    zeros: dict[str, schema.Tensor] = {}
    with_zeros: dict[str, schema.ExecutionPlan] = {}
    for plan in plans:
        for tensor in (each for each in _tensors(plan) if each.allocation_info and each.extra_tensor_info):
            name = tensor.extra_tensor_info.fully_qualified_name
            data = stored_bytes(state[name], tensor.dim_order)
            if len(data) > _MOST_ZEROS_STORED and data.count(0) == len(data):
                zeros[name], with_zeros[plan.name] = dataclasses.replace(tensor, extra_tensor_info=None), plan
            else:
                tensor.data_buffer_idx = stored.setdefault(data, len(stored))
    if zeros:
        arena = next(iter(zeros.values())).allocation_info.memory_id
        end = max(plan.non_const_buffer_sizes[arena] for plan in with_zeros.values())
        place = schema.AllocationDetails(arena, end % 2**32, end // 2**32)
        is_true, static = stored.setdefault(b"\1", len(stored)), schema.TensorShapeDynamism.STATIC
        is_first_call = schema.Tensor(schema.ScalarType.BOOL, 0, [1], [0], False, 0, is_true, place, static)
        for plan in with_zeros.values():
            plan.non_const_buffer_sizes[arena] = end + _ALIGNMENT
            _clear_once(plan, list(zeros.values()), is_first_call)


def _clear_once(plan: schema.ExecutionPlan, buffers: list[schema.Tensor], is_first_call: schema.Tensor) -> None:
    """Module zeroes the memory that it plans, but an app may bring its own. So loading sets a flag, and the first call
    that finds it set clears the buffers, and then the flag."""
    plan.operators.append(schema.Operator("aten::zeros", "out"))
    calls = []
    for tensor in (*buffers, is_first_call):
        sizes = added(plan, schema.IntList([added(plan, schema.Int(size)) for size in tensor.sizes]))
        target = added(plan, tensor)
        calls.append(schema.KernelCall(len(plan.operators) - 1, [sizes, target, target]))
    start = [schema.JumpFalseCall(target, 1 + len(calls)), *calls]
    (chain,) = plan.chains
    for instruction in chain.instructions:
        if isinstance(instruction.instr_args, schema.JumpFalseCall):
            instruction.instr_args.destination_instruction += len(start)
    chain.instructions[:0] = map(schema.Instruction, start)
