"""Which operators to keep whole before ExecuTorch decomposes a program."""

import collections

import torch
from torch import fx
from torch._ops import OpOverload
from torch.export import ExportedProgram

from xnnlower.backend.operators.registry import CONFIGS, Trait, aten
from xnnlower.backend.reading.bodies import all_nodes, with_bodies
from xnnlower.backend.reading.calls import is_item, tensors_of
from xnnlower.backend.reading.constants import Constants
from xnnlower.partitioner.grouping import is_idle
from xnnlower.partitioner.planning import Policy
from xnnlower.partitioner.trial import try_delegate
from xnnlower.serialization.graph import MAX_RANK

# These two are never decomposed, so ExecuTorch has no use for a request.
_ALWAYS_WHOLE = (aten.upsample_nearest2d.vec, aten.upsample_bilinear2d.vec)
_PRODUCTS = (aten.linear.default, aten.matmul.default, aten.scaled_dot_product_attention.default)


def operators_to_preserve(program: ExportedProgram, policy: Policy) -> list[OpOverload]:
    """Those of which every use will be delegated, and those that run faster whole outside a delegate too.

    Any other preserved node that is then refused has no kernel to fall back on. A filter by node would serve too, but
    ExecuTorch answers it by tracing the program once more, and the decomposed forms lower as well.
    """
    wanted = {target for target, config in CONFIGS.items() if config.traits & Trait.PRESERVED} - set(_ALWAYS_WHOLE)
    with_kernels = [target for target, config in CONFIGS.items() if config.traits & Trait.HAS_KERNEL]
    # `pad` turns into them as it is decomposed.
    is_padded = any(node.target in (aten.pad.default, *with_kernels) for node in calls_in(program))
    preserved = [*with_kernels * is_padded, *always_delegated(program, wanted, policy)]
    if _may_make_refused_products(program, preserved, policy):
        return [target for target in preserved if target not in (aten.linear.default, aten.matmul.default)]
    return preserved


def _may_make_refused_products(program: ExportedProgram, preserved: list[OpOverload], policy: Policy) -> bool:
    """Other operators decompose into linear and matmul, and those new nodes would be preserved unchecked."""
    unlowered = {torch.float64, *([] if policy.context.options.enable_bf16 else [torch.bfloat16])}
    for node in calls_in(program):
        target = node.target
        if not isinstance(target, OpOverload) or target.namespace != "aten" or target in preserved:
            continue
        if target in _PRODUCTS and aten.matmul.default in preserved:
            return True
        tensors = [tensor for part in (node, *node.all_input_nodes) for tensor in tensors_of(part)]
        if any(x.dtype in unlowered or x.is_complex() or x.dim() > MAX_RANK for x in tensors):
            return True
    return False


def always_delegated(program: ExportedProgram, targets: set[OpOverload], policy: Policy) -> list[OpOverload]:
    uses = collections.defaultdict(list)
    for node in calls_in(program):
        if node.target in targets:
            uses[node.target].append(node)
    if not uses:
        return []
    constants = policy.constants(program)
    reached = {module.graph for module in with_bodies(program.graph_module, delegable_only=True)}
    return [
        target
        for target, nodes in uses.items()
        if all(node.graph in reached and lowers_alone(node, constants, policy) for node in nodes)
    ]


def calls_in(program: ExportedProgram) -> list[fx.Node]:
    return [node for node in all_nodes(program.graph_module) if node.op == "call_function"]


def lowers_alone(node: fx.Node, constants: Constants, policy: Policy) -> bool:
    # Whether a constant or idle node is delegated depends on its neighbours, which are not known yet.
    if node in constants or is_idle(node) or policy.objection(node, constants):
        return False
    return not try_delegate([node, *filter(is_item, node.users)], constants)
