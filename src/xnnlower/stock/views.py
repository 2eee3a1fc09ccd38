"""Lets a delegate read the filled part of a cache where it lies. Any slice, in the runtime or in XNNPACK, is a copy.

The runtime's `empty` resizes its result and writes nothing. So a result that the file places on a buffer's own memory
is a view of as many rows as each call asks for.
"""

import dataclasses

import torch
from executorch.exir import schema

_NAME = "xnnlower::rows_in_place"
_library = torch.library.Library("xnnlower", "FRAGMENT")
_library.define("rows_in_place(Tensor buffer, int start, SymInt count) -> Tensor")
_library.define("rows_in_place.out(Tensor buffer, int start, SymInt count, *, Tensor(a!) out) -> Tensor(a!)")
_library.impl("rows_in_place", lambda x, start, count: x.flatten(0, -2).narrow_copy(0, start, count), "CPU")
torch.library.register_fake(_NAME, lambda x, start, count: x.new_empty(count, x.shape[-1]), lib=_library)

# Of a float32 buffer that the method writes, taken as a matrix. It must not be written again while they are in use.
rows_in_place = torch.ops.xnnlower.rows_in_place.default


def added(plan: schema.ExecutionPlan, value: schema.KernelTypes) -> int:
    """The new value's index."""
    plan.values.append(schema.EValue(value))
    return len(plan.values) - 1


def place_views(plan: schema.ExecutionPlan) -> None:
    """Turn each `rows_in_place` of an emitted method into what the stock runtime can run."""
    if (operator := schema.Operator(_NAME, "out")) not in plan.operators:
        return
    index = plan.operators.index(operator)
    plan.operators[index] = schema.Operator("aten::empty", "out")
    no_format = added(plan, schema.Null())
    for call in (each.instr_args for each in plan.chains[0].instructions):
        if isinstance(call, schema.KernelCall) and call.op_index == index:
            buffer, start, _, view, _ = (plan.values[argument].val for argument in call.args)
            if not (buffer.extra_tensor_info and buffer.allocation_info):
                raise RuntimeError("ExecuTorch gave a view something other than a buffer that the method writes")
            place, width = buffer.allocation_info, buffer.sizes[-1]
            high, low = divmod(place.memory_offset + start.int_val * width * torch.float32.itemsize, 2**32)
            view.allocation_info = dataclasses.replace(place, memory_offset_low=low, memory_offset_high=high)
            sizes = added(plan, schema.IntList([call.args[2], added(plan, schema.Int(width))]))
            call.args = [sizes, no_format, *call.args[3:]]
