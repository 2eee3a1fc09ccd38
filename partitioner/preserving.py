"""Which operators to keep whole before ExecuTorch decomposes a program."""

import collections
from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload
from torch.export import ExportedProgram

from xnnlower.backend.operators.registry import CONFIGS, Trait, aten
from xnnlower.backend.reading.calls import is_item, tensors_of
from xnnlower.backend.reading.constants import Constants
from xnnlower.backend.reading.stand_ins import SPLITS_AS_SLICES, STAND_INS
from xnnlower.partitioner.grouping import is_idle
from xnnlower.partitioner.planning import Policy, control_flow_bodies
from xnnlower.partitioner.trial import try_delegate
from xnnlower.serialization.graph import MAX_RANK

# These two are never decomposed, so ExecuTorch has no use for a request.
_ALWAYS_WHOLE = (aten.upsample_nearest2d.vec, aten.upsample_bilinear2d.vec)
_PRODUCTS = (aten.linear.default, aten.matmul.default, aten.scaled_dot_product_attention.default)


def operators_to_preserve(program: ExportedProgram, policy: Policy) -> list[OpOverload]:
    """Those of which every use will be delegated.

    A preserved node that is then refused has no kernel to fall back on. A filter by node would serve too, but
    ExecuTorch answers it by tracing the program once more, and the decomposed forms lower as well.
    """
    wanted = {target for target, config in CONFIGS.items() if config.traits & Trait.PRESERVED} - set(_ALWAYS_WHOLE)
    preserved = _always_delegated(program, wanted, policy)
    if _may_make_refused_products(program, preserved, policy):
        return [target for target in preserved if target not in (aten.linear.default, aten.matmul.default)]
    return preserved


def _may_make_refused_products(program: ExportedProgram, preserved: list[OpOverload], policy: Policy) -> bool:
    """Other operators decompose into linear and matmul, and those new nodes would be preserved unchecked."""
    unlowered = {torch.float64, *([] if policy.context.options.enable_bf16 else [torch.bfloat16])}
    for node in _calls(program):
        target = node.target
        if not isinstance(target, OpOverload) or target.namespace != "aten" or target in preserved:
            continue
        if target in _PRODUCTS and aten.matmul.default in preserved:
            return True
        tensors = [tensor for part in (node, *node.all_input_nodes) for tensor in tensors_of(part)]
        if any(x.dtype in unlowered or x.is_complex() or x.dim() > MAX_RANK for x in tensors):
            return True
    return False


def with_stand_ins(program: ExportedProgram, policy: Policy) -> ExportedProgram:
    """A copy of the program without the operators that ExecuTorch's checks mishandle, or else the program itself."""
    table: dict[Any, Any] = {target: STAND_INS[target] for target in _always_delegated(program, set(STAND_INS), policy)}
    splits = (node for node in _calls(program) if node.target in (aten.chunk.default, *SPLITS_AS_SLICES))
    if any(isinstance(tensors_of(node)[0].shape[0], torch.SymInt) for node in splits):
        table |= SPLITS_AS_SLICES
    return program.run_decompositions(table) if table else program


def _always_delegated(program: ExportedProgram, targets: set[OpOverload], policy: Policy) -> list[OpOverload]:
    uses = collections.defaultdict(list)
    for node in _calls(program):
        if node.target in targets:
            uses[node.target].append(node)
    if not uses:
        return []
    constants = policy.constants(program)
    return [
        target for target, nodes in uses.items() if all(_lowers(node, program, constants, policy) for node in nodes)
    ]


def _calls(program: ExportedProgram) -> list[fx.Node]:
    modules = (program.graph_module, *control_flow_bodies(program.graph_module))
    return [node for module in modules for node in module.graph.nodes if node.op == "call_function"]


def _lowers(node: fx.Node, program: ExportedProgram, constants: Constants, policy: Policy) -> bool:
    # Whether a constant or idle node is delegated depends on its neighbours, which are not known yet.
    if node.graph is not program.graph or node in constants or is_idle(node) or policy.objection(node, constants):
        return False
    return not try_delegate([node, *filter(is_item, node.users)], constants)
