"""The place in a decoder's graph where its tokens have become embeddings, and where an image's come in."""

from typing import Any

import torch
from torch import fx

from xnnlower.hub.decoders.attention import attend
from xnnlower.hub.decoders.opaque import opaque
from xnnlower.hub.decoders.tracing import agree
from xnnlower.judging.logits import with_positions
from xnnlower.quantization.graph.stored import add_buffer, copy_of, drop_unused_tensors
from xnnlower.support.errors import ToolError

aten = torch.ops.aten


def embedded(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


_opaque_embedded = opaque(embedded, lambda x: x.shape)


def mark_embeddings(model: Any) -> None:
    """Before it is traced."""
    model.get_input_embeddings().register_forward_hook(lambda module, tokens, result: _opaque_embedded(result))


def _mark(module: fx.GraphModule) -> fx.Node:
    if len(marks := module.graph.find_nodes(op="call_function", target=embedded)) != 1:
        raise ToolError("its decoder does not look its tokens up once")
    return marks[0]


def with_image(module: fx.GraphModule, features: torch.Tensor, places: range, is_block: bool) -> fx.GraphModule:
    """A copy that has an image at these places of any text. In a block, its positions all see each other."""
    module = copy_of(module)
    with module.graph.inserting_before(mark := _mark(module)):
        image = add_buffer(module, "image", features)
    mark.target, mark.args = aten.slice_scatter.default, (mark.args[0], image, 1, places.start, places.stop)
    for node in module.graph.find_nodes(op="call_function", target=attend) if is_block else ():
        node.args = *node.args[:7], list(places)
    module.recompile()
    return module


@torch.no_grad()
def sees_in_blocks(
    module: fx.GraphModule, tokens: torch.Tensor, features: torch.Tensor, places: range, logits: torch.Tensor
) -> bool:
    """Which way the graph gives transformers' logits for an image."""
    decoder_of(module, is_flagged=False)
    for is_block in (False, True):
        if agree(with_image(module, features, places, is_block)(*with_positions(tokens)), logits):
            return is_block
    raise ToolError("an image reaches its decoder in other ways than as embeddings")


def embedding_of(module: fx.GraphModule, is_flagged: bool) -> fx.GraphModule:
    """From tokens to embeddings."""
    module = copy_of(module)
    graph, result = module.graph, _mark(module).all_input_nodes[0]
    with graph.inserting_before(output := graph.output_node()):
        output.args = (graph.call_function(flagged, (result, 0.0)) if is_flagged else result,)
    graph.eliminate_dead_code()
    graph.erase_node(graph.find_nodes(op="placeholder")[1])
    return _finished(module)


def decoder_of(module: fx.GraphModule, is_flagged: bool) -> tuple[fx.GraphModule, fx.Node | None]:
    """From embeddings and positions to logits, and the node of their flag if they have one."""
    module = copy_of(module)
    graph, mark = module.graph, _mark(module)
    given, positions = graph.find_nodes(op="placeholder")
    lengths = graph.find_nodes(op="call_function", target=aten.sym_size.int)
    for node in (node for node in lengths if str(node.meta["val"]) == str(given.meta["val"].shape[1])):
        node.args = given, 1
    with graph.inserting_before(positions.next):
        flag = graph.call_function(_flag, (given,)) if is_flagged else None
    mark.target, mark.args = (aten.slice.Tensor, (given, 2, 0, -1)) if is_flagged else (aten.alias.default, (given,))
    graph.eliminate_dead_code(lambda node: node is flag or node.is_impure())
    if given.users.keys() - {mark, flag, *lengths}:
        raise ToolError("its decoder reads its tokens as well as their embeddings")
    return _finished(module), flag


def _finished(module: fx.GraphModule) -> fx.GraphModule:
    drop_unused_tensors(module)
    module.recompile()
    return module


# The functions below are traced into the file.


def flagged(embeddings: torch.Tensor, flag: float) -> torch.Tensor:
    """The runner tells the decoder nothing but embeddings. So one more channel says whether they are an image's."""
    return torch.nn.functional.pad(embeddings, (0, 1), value=flag)


def _flag(embeddings: torch.Tensor) -> torch.Tensor:
    return embeddings[0, :1, -1:]
