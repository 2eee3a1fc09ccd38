"""Spares torch and ExecuTorch the work that they repeat in every lowering, which is most of a small model's cost.

None of it is xnnlower's work, and none of it changes a file: tests/end_to_end/test_shortcuts.py compares the bytes.
"""

import contextlib
import functools
from unittest import mock

import torch
from executorch.exir import passes
from executorch.exir.passes import memory_format_ops_pass
from executorch.exir.program import _program
from executorch.exir.verification import verifier
from torch import fx
from torch._export import utils as export_utils
from torch._subclasses import fake_impls
from torch.export import exported_program
from torch.utils import _pytree as pytree

aten = torch.ops.aten
_taken = contextlib.ExitStack()


def take():
    _replace(export_utils, "_collect_all_valid_cia_ops_for_namespace", _remembering_scans)
    _replace(exported_program, "_override_composite_implicit_decomp", _replaying_overrides)
    _replace(verifier, "_check_tensor_args_matching_op_allowed_dtype", _checking_each_signature_once)
    for retracing, has_work in _RETRACING_PASSES.items():
        _replace(retracing, "call", functools.partial(_skipping_idle_pass, has_work))
    _replace(fx.GraphModule, "code", lambda _: property(lambda module: module.graph.python_code("self").src))
    _replace(_program, "_generate_edge_program", _generating_code_on_demand)
    for method in ("to_backend", "to_executorch"):
        _replace(_program.EdgeProgramManager, method, _generating_code_on_demand)


@contextlib.contextmanager
def not_taken():
    _taken.close()
    try:
        yield
    finally:
        take()


def _replace(owner, name, wrap):
    _taken.enter_context(mock.patch.object(owner, name, wrap(getattr(owner, name))))


def _remembering_scans(scan):
    """torch searches all of its operators several times in each export."""
    found = {}

    def remembered(namespace):
        key = namespace, tuple(namespace)
        if key not in found:
            found[key] = scan(namespace)
        return set(found[key])

    return remembered


def _replaying_overrides(override):
    """Each decomposition builds the same kernels for hundreds of operators, and then discards them."""
    recorded = {}
    fake_kernels = fake_impls.op_implementations_dict

    def kernels_for(op, decomposition):
        if op not in recorded or recorded[op][0] != op.py_kernels or op in fake_kernels:
            before, has_own_fake = dict(op.py_kernels), op in fake_kernels
            with override({op: decomposition}):
                recorded[op] = before, dict(op.py_kernels), fake_kernels[op]
            if has_own_fake:  # torch uses it once, and then drops it.
                return recorded.pop(op)
        return recorded[op]

    @contextlib.contextmanager
    def replayed(decompositions):
        kernels = {op: kernels_for(op, decomposition) for op, decomposition in decompositions.items()}
        for op, (_, during, fake_kernel) in kernels.items():
            op.py_kernels.update(during)
            op.py_kernels[torch.DispatchKey.CompositeImplicitAutograd] = decompositions[op]
            op._dispatch_cache.clear()
            fake_kernels[op] = fake_kernel
        try:
            yield
        finally:
            for op, (before, _, _) in kernels.items():
                op.py_kernels.clear()
                op.py_kernels.update(before)
                op._dispatch_cache.clear()
                fake_kernels.pop(op, None)

    return replayed


def _checking_each_signature_once(check):
    """ExecuTorch runs the whole graph to check its operators' types, each time that it copies a program."""
    passed = set()

    def types_of(node):
        return tuple(getattr(value, "dtype", type(value)) for value in pytree.tree_leaves(node.meta.get("val")))

    def signature(node):
        operands = fx.node.map_arg((node.args, node.kwargs), types_of)
        return node.target, repr(operands), types_of(node)

    def checked(module):
        signatures = {signature(node) for node in module.graph.nodes if node.op == "call_function"}
        if not signatures <= passed:
            check(module)
            # The check gives up at the first branch, loop or delegate.
            if not any(isinstance(target, torch._ops.HigherOrderOperator) for target, _, _ in signatures):
                passed.update(signatures)

    return checked


def _is_view(node):
    return getattr(node.target, "is_view", False)


def _has_number_for_tensor(node):
    parameters = node.target._schema.arguments if hasattr(node.target, "_schema") else ()
    given = dict(zip((parameter.name for parameter in parameters), node.args, strict=False)) | node.kwargs
    tensors = (given.get(each.name) for each in parameters if isinstance(each.type, torch.TensorType))
    return not all(isinstance(x, fx.Node) and isinstance(x.meta.get("val"), torch.Tensor) for x in tensors)


def _mixes_types(node):
    types = {getattr(x.meta.get("val"), "dtype", None) for x in (node, *node.all_input_nodes)}
    promoting = (aten.add, aten.sub, aten.mul, aten.div, aten.minimum)
    is_promoting = getattr(node.target, "overloadpacket", None) in promoting
    return is_promoting and (len(types) > 1 or _has_number_for_tensor(node))


# Each of these traces the whole graph anew, whether or not it has a node of the kind that the pass changes.
_RETRACING_PASSES = {
    passes.NormalizeTransposePass: lambda node: node.target is aten.t.default,
    passes.ReplaceBrokenOpsWithFunctionalOpsPass: _is_view,
    passes.ScalarToTensorPass: _has_number_for_tensor,
    passes.SymToTensorPass: _has_number_for_tensor,
    _program.RemoveMixedTypeOperators: _mixes_types,
    passes.MemoryFormatOpsPass: lambda node: node.target in memory_format_ops_pass.DimOrderOpsMap,
    _program.LegalizePortableDimOrderPass: lambda node: (
        node.target in _program.LegalizePortableDimOrderPass._target_ops
    ),
}


def _skipping_idle_pass(has_work, call):
    def called(self, module):
        has_bodies = any(isinstance(child, fx.GraphModule) for child in module.children())
        if has_bodies or any(has_work(node) for node in module.graph.nodes if node.op == "call_function"):
            return call(self, module)
        return passes.PassResult(module, False)

    return called


def _generating_code_on_demand(function):
    """Every intermediate graph is turned into Python source and compiled, though hardly any is ever called."""
    recompile = fx.GraphModule.recompile

    def forward(module, *args, **kwargs):
        recompile(module)
        return module.forward(*args, **kwargs)

    def postpone(module):
        if type(module.graph._codegen) is not fx.CodeGen:
            return recompile(module)
        type(module).forward, module._code = forward, ""

    @functools.wraps(function)
    def called(*args, **kwargs):
        with mock.patch.object(fx.GraphModule, "recompile", postpone):
            return function(*args, **kwargs)

    return called
