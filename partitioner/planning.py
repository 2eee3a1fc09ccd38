"""Decides the delegates of one Edge program."""

import collections
import dataclasses
from collections.abc import Callable, Iterator, Sequence

from executorch.exir.delegate import executorch_call_delegate
from torch import fx
from torch.export import ExportedProgram

from xnnlower.backend.context import Context
from xnnlower.backend.errors import Unsupported
from xnnlower.backend.frontend.checks import check
from xnnlower.backend.reading.calls import is_item, item_of, module_of, tensors_of
from xnnlower.backend.reading.constants import Constants
from xnnlower.backend.reading.facts import FACTS, Facts
from xnnlower.partitioner import cutting, grouping
from xnnlower.partitioner.exactness import exactness
from xnnlower.partitioner.selection import Selection, float_linear_weights
from xnnlower.partitioner.state import shared_state
from xnnlower.partitioner.suspects import suspects
from xnnlower.partitioner.trial import attempt, try_delegate

_IDLE = Unsupported("no delegated computation is next to it, and a delegate would only pass the tensor through")
_IN_CONTROL_FLOW = Unsupported("it is in the body of a branch or loop", "Move heavy work out of the body.")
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
        return Constants(program, weights | shared_state(program))

    def objection(self, node: fx.Node, constants: Constants) -> Unsupported | None:
        def run(node: fx.Node) -> None:
            check(node, constants, self.context)
            self.selection.check(node)

        return attempt(node, run)


@dataclasses.dataclass(frozen=True)
class Plan:
    delegates: list[list[fx.Node]]
    refusals: dict[fx.Node, Unsupported]


def plan(program: ExportedProgram, policy: Policy) -> Plan:
    nodes, constants = list(program.graph.nodes), policy.constants(program)
    operators = [node for node in nodes if _computes_tensors(node)]
    (exact, declined), suspect = exactness(program, constants), suspects(program, constants)
    for node in nodes:
        node.meta[FACTS] = Facts(node in exact, node in suspect, is_within(module_of(node), policy.float32_modules))
    refusals = declined | {
        node: error for node in operators if node not in constants and (error := policy.objection(node, constants))
    }
    group: Callable[..., grouping.Assignment] = grouping.by_operator if policy.per_op_mode else grouping.by_stage
    # A refusal changes the delegates around it, so they are tried again until all of them lower.
    while True:
        accepted = {node for node in operators if node not in constants and node not in refusals}
        claimed = accepted | {node for node in nodes if is_item(node) and item_of(node)[0] in accepted}
        calls = group(nodes, claimed)
        assignment = grouping.with_constants(nodes, calls, constants, refusals)
        failures = {node: _IDLE for node in grouping.idle_nodes(calls) if not is_item(node)}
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
    for body in control_flow_bodies(program.graph_module):
        outside |= dict.fromkeys(filter(_computes_tensors, body.graph.nodes), _IN_CONTROL_FLOW)
    return Plan(_delegates(nodes, assignment), outside)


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


def is_within(path: str, modules: Sequence[str]) -> bool:
    return any(f"{path}.".startswith(f"{module}.") for module in modules)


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


def control_flow_bodies(module: fx.GraphModule) -> Iterator[fx.GraphModule]:
    for child in module.children():
        if isinstance(child, fx.GraphModule):
            yield child
            yield from control_flow_bodies(child)


def _computes_tensors(node: fx.Node) -> bool:
    is_call = node.op == "call_function" and node.target is not executorch_call_delegate
    return is_call and not is_item(node) and bool(tensors_of(node))
