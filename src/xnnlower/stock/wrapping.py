"""A .pte around one bare delegate, for a runner that takes nothing less."""

from collections.abc import Sequence

import numpy as np
from executorch.exir import schema
from executorch.exir._serialize._named_data_store import NamedDataStore
from executorch.exir._serialize._program import PTEFile, serialize_pte_binary

from xnnlower.backend.output.encoding import Encoded
from xnnlower.runtime.dtypes import argument_dtype
from xnnlower.serialization.blob import write_blob
from xnnlower.serialization.program import XNNPACK_BACKEND
from xnnlower.stock.runner import SCALAR_TYPES

_ALIGNMENT = 16
_OVER_READ = 128


def as_program(delegate: Encoded, inputs: Sequence[np.ndarray]) -> bytes:
    graph = delegate.graph
    results = (graph.values[value_id] for _, value_id in sorted(graph.outputs.items()))
    arrays = [*inputs, *(np.empty(value.dims, argument_dtype(value.datatype)) for value in results)]
    indices = list(range(len(arrays)))
    blob = schema.BackendDelegateDataReference(schema.DataLocation.INLINE, 0)
    call = schema.Instruction(schema.DelegateCall(0, indices))
    method = schema.ExecutionPlan(
        name="forward",
        container_meta_type=schema.ContainerMetadata("", ""),
        values=[schema.EValue(_tensor(array, arena)) for arena, array in enumerate(arrays, 1)],
        inputs=indices[: len(inputs)],
        outputs=indices[len(inputs) :],
        chains=[schema.Chain(inputs=[], outputs=[], instructions=[call], stacktrace=None)],
        operators=[],
        delegates=[schema.BackendDelegate(XNNPACK_BACKEND, blob, [])],
        non_const_buffer_sizes=[0, *(array.nbytes + _OVER_READ for array in arrays)],  # Arena 0 is never used.
    )
    program = schema.Program(
        version=0,
        execution_plan=[method],
        constant_buffer=[schema.Buffer(b"")],
        backend_delegate_data=[schema.BackendDelegateInlineData(write_blob(graph))],
        segments=[],
        constant_segment=schema.SubsegmentOffsets(0, []),
    )
    store = NamedDataStore()
    for key, stored in delegate.named_data.items():
        store.add_named_data(key, stored.data, _ALIGNMENT)
    file = PTEFile(program, named_data=store.get_named_data_store_output())
    return bytes(serialize_pte_binary(file, extract_delegate_segments=True))


def _tensor(array: np.ndarray, arena: int) -> schema.Tensor:
    return schema.Tensor(
        scalar_type=schema.ScalarType(SCALAR_TYPES[array.dtype.name]),
        storage_offset=0,
        sizes=list(array.shape),
        dim_order=list(range(array.ndim)),
        requires_grad=False,
        layout=0,
        data_buffer_idx=0,
        allocation_info=schema.AllocationDetails(arena, 0, 0),
        shape_dynamism=schema.TensorShapeDynamism.STATIC,
    )
