"""Decides the delegates of one Edge program."""

import collections
import dataclasses
from collections.abc import Callable, Sequence

from executorch.exir.delegate import executorch_call_delegate
from torch import fx
from torch.export import ExportedProgram

from xnnlower.backend.context import Context
from xnnlower.backend.errors import Unsupported
from xnnlower.backend.frontend.checks import check
from xnnlower.backend.operators.decoders import SCALED
from xnnlower.backend.reading.bodies import DELEGABLE, all_nodes, bodies_of
from xnnlower.backend.reading.calls import is_item, is_within, item_of, module_of, target_of, tensors_of
from xnnlower.backend.reading.constants import Constants
from xnnlower.partitioner import cutting, grouping
from xnnlower.partitioner.branch_order import bears_reordering
from xnnlower.partitioner.int64 import stranded
from xnnlower.partitioner.layouts import readers_of_unsettled
from xnnlower.partitioner.selection import Selection, float_linear_weights
from xnnlower.partitioner.state import shared_state
from xnnlower.partitioner.studying import study
from xnnlower.partitioner.trial import attempt, try_delegate

_IDLE = Unsupported("no delegated computation is next to it, and a delegate would only pass the tensor through")
_OUT_OF_REACH = Unsupported("ExecuTorch delegates nothing inside this kind of loop", "Write the loop with scan or map.")
_WOULD_REORDER = Unsupported(
    "a delegate would reorder the graph, and ExecuTorch lets one branch overwrite another's results",
    "Use to_edge_transform_and_lower.",
)
_CONSTANT_OUTSIDE = Unsupported("it is constant, but an operator outside the delegate reads it")


@dataclasses.dataclass(frozen=True)
class Policy:
    context: Context
    selection: Selection
    per_op_mode: bool
    run_time_linear_weights: bool
    float32_modules: tuple[str, ...]

    def constants(self, program: ExportedProgram) -> Constants:
        weights = float_linear_weights(program.graph.nodes) if self.run_time_linear_weights else set()
        factors = {node.all_input_nodes[1] for node in program.graph.nodes if target_of(node) is SCALED}
        return Constants(program, weights | factors | shared_state(program))

    def objection(self, node: fx.Node, constants: Constants) -> Unsupported | None:
        def run(node: fx.Node) -> None:
            check(node, constants, self.context.options)
            self.selection.check(node)

        return attempt(node, run)


@dataclasses.dataclass(frozen=True)
class Plan:
    delegates: list[list[fx.Node]]
    refusals: dict[fx.Node, Unsupported]


def plan(program: ExportedProgram, policy: Policy) -> Plan:
    constants = policy.constants(program)
    return _plan(program.graph, constants, policy, study(program.graph_module, constants, policy.float32_modules))


def _plan(graph: fx.Graph, constants: Constants, policy: Policy, ruled_out: dict[fx.Node, Unsupported]) -> Plan:
    nodes = list(graph.nodes)
    operators = [node for node in nodes if _computes_tensors(node)]
    refusals = ruled_out | {
        node: error for node in operators if node not in constants and (error := policy.objection(node, constants))
    }
    if not bears_reordering(graph):
        refusals = dict.fromkeys(operators, _WOULD_REORDER) | refusals
    group: Callable[..., grouping.Assignment] = grouping.by_operator if policy.per_op_mode else grouping.by_stage
    # A refusal changes the delegates around it, so they are tried again until all of them lower.
    while True:
        accepted = {node for node in operators if node not in constants and node not in refusals}
        claimed = accepted | {node for node in nodes if is_item(node) and item_of(node)[0] in accepted}
        failures = stranded(nodes, claimed, constants, policy.context.target.gives_int64)
        if failures := failures or readers_of_unsettled([node for node in nodes if node not in constants], claimed):
            refusals |= failures
            continue
        calls = group(nodes, claimed)
        assignment = grouping.with_constants(nodes, calls, constants, refusals)
        failures = {node: _IDLE for node in grouping.idle_nodes(calls) if not is_item(node)}
        failures = failures or _beside_empty_tensors(nodes, assignment, constants)
        if not (failures := failures or _all_failures(nodes, assignment, constants, policy)):
            break
        refusals |= failures
    if (parts := cutting.cut(nodes, calls, constants)) is not calls:
        parts = grouping.with_constants(nodes, parts, constants, refusals)
        # No cut is worth an operator outside.
        loses_operator = any(node in assignment and node not in parts for node in operators)
        if not (loses_operator or _all_failures(nodes, parts, constants, policy)):
            assignment = parts
    outside = {node: refusals.get(node, _CONSTANT_OUTSIDE) for node in operators if node not in assignment}
    delegates = _delegates(nodes, assignment)
    for node, body in [(flow, body) for flow in operators for body in bodies_of(flow)]:
        if node.target in DELEGABLE:
            inner = _plan(body.graph, constants, policy, ruled_out)
            delegates, outside = delegates + inner.delegates, outside | inner.refusals
        else:
            outside |= dict.fromkeys(filter(_computes_tensors, all_nodes(body)), _OUT_OF_REACH)
    return Plan(delegates, outside)


def _beside_empty_tensors(
    nodes: list[fx.Node], assignment: grouping.Assignment, constants: Constants
) -> dict[fx.Node, Unsupported]:
    """A file whose stored tensors outside the delegates are all empty does not load. So another one stays too."""
    sizes = {x: tensor.numel() for x in nodes if x.op == "placeholder" and x in constants for tensor in tensors_of(x)}
    left = [size for node, size in sizes.items() if node not in assignment]
    taken = [node for node in sizes if node in assignment]
    return {min(taken, key=sizes.__getitem__): _CONSTANT_OUTSIDE} if taken and left and not any(left) else {}


def _delegates(nodes: list[fx.Node], assignment: grouping.Assignment) -> list[list[fx.Node]]:
    members = collections.defaultdict(list)
    for node in nodes:
        if node in assignment:
            members[assignment[node]].append(node)
    return [members[number] for number in sorted(members)]


def _all_failures(
    nodes: list[fx.Node], assignment: grouping.Assignment, constants: Constants, policy: Policy
) -> dict[fx.Node, Unsupported]:
    each = (_failures(delegate, assignment, constants, policy) for delegate in _delegates(nodes, assignment))
    return {node: error for failures in each for node, error in failures.items()}


def unknown_modules(program: ExportedProgram, modules: Sequence[str]) -> list[str]:
    return [
        module for module in modules if not any(is_within(module_of(node), [module]) for node in program.graph.nodes)
    ]


def _failures(
    delegate: list[fx.Node], assignment: grouping.Assignment, constants: Constants, policy: Policy
) -> dict[fx.Node, Unsupported]:
    # A weight that several delegates read is copied into each.
    shared = {x: None for node in delegate for x in node.all_input_nodes if x.op == "placeholder" and x in assignment}
    calls = [node for node in delegate if node.op != "placeholder"]
    own = constants.restricted([*shared, *calls])
    # What was accepted for having constant operands may have lost them to another delegate.
    doubtful = (node for node in calls if any(x in constants and x not in own for x in node.all_input_nodes))
    failures = {node: error for node in doubtful if _computes_tensors(node) and (error := policy.objection(node, own))}
    return failures or try_delegate(calls, own)


def _computes_tensors(node: fx.Node) -> bool:
    is_call = node.op == "call_function" and node.target is not executorch_call_delegate
    return is_call and not is_item(node) and bool(tensors_of(node))
