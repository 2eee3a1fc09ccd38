"""Random damage to bytes, and to graphs."""

from dataclasses import fields, replace

from xnnlower.serialization.blob_schema import NODE_LAYOUTS
from xnnlower.serialization.graph import Datatype, Op

SMALL_NUMBERS = (0, 1, 1, 2, 3, 4, 5, 7, 9, 17)
LARGE_NUMBERS = tuple(2**bit + 1 for bit in range(6, 32))
EDGE_WORDS = (0, 1, 255, 256, 65535, 1 << 16, 1 << 20, 1 << 24, 2**31 - 1, 2**31, 2**32 - 2, 2**32 - 1)
# Infinity, NaN, -1, a denormal, and two extreme scales.
FLOAT_WORDS = (0x7F800000, 0x7FC00000, 0xBF800000, 0x00000100, 0x01000000, 0x7E000000)


def damage_bytes(original, chance):
    if chance.random() < 0.1:
        return original[: chance.randrange(len(original))]
    data = bytearray(original)
    # Mostly aim at words in use, since much of a small file is padding.
    words = range(0, len(data) - 3, 4)
    used = [start for start in words if any(data[start : start + 4])]
    for _ in range(chance.choice((1, 1, 1, 1, 2, 2, 4))):
        start = chance.choice(used if chance.random() < 0.9 else words)
        if chance.random() < 0.6:
            data[start + chance.randrange(4)] ^= 1 << chance.randrange(8)
        else:
            nearby = (int.from_bytes(data[start : start + 4], "little") + chance.randint(-3, 3)) % 2**32
            word = chance.choice((nearby, chance.randrange(16), chance.choice(EDGE_WORDS + FLOAT_WORDS)))
            data[start : start + 4] = word.to_bytes(4, "little")
    return bytes(data)


def damage_graph(graph, chance):
    """Well-formed changes. Far more of these than of flipped bits get as far as XNNPACK."""
    nodes, values = list(graph.nodes), dict(graph.values)
    for _ in range(chance.randint(1, 3)):
        index = chance.randrange(len(nodes))
        node = nodes[index]
        match chance.choice(("params", "params", "params", "flags", "op", "operand", "datatype")):
            case "params" if node.params:
                name = chance.choice(fields(node.params)).name
                numbers = SMALL_NUMBERS if chance.random() < 0.7 else LARGE_NUMBERS
                params = replace(node.params, **{name: nudge(getattr(node.params, name), chance, numbers)})
                nodes[index] = replace(node, params=params)
            case "flags":
                nodes[index] = replace(node, flags=node.flags ^ chance.choice((0x1, 0x4, 0x8, 0x20, 0x40)))
            case "op":
                alike = [op for op in Op if NODE_LAYOUTS[op] is NODE_LAYOUTS[node.op]]
                nodes[index] = replace(node, op=chance.choice(alike))
            case "datatype":
                datatype = chance.choice(list(Datatype))
                for value_id in chance.choice((node.inputs, node.outputs, node.inputs + node.outputs)):
                    values[value_id] = replace(values[value_id], datatype=datatype)
            case _:
                inputs = list(node.inputs)
                inputs[chance.randrange(len(inputs))] = chance.choice(list(values))
                nodes[index] = replace(node, inputs=tuple(inputs))
    # Values that stop being outputs are open to XNNPACK's rewrites.
    outputs = {position: value_id for position, value_id in graph.outputs.items() if chance.random() < 0.8}
    return replace(graph, nodes=tuple(nodes), values=values, outputs=outputs or graph.outputs)


def nudge(number, chance, numbers=SMALL_NUMBERS):
    """One of `numbers` in place of `number`, or of some items of a tuple."""
    if isinstance(number, tuple):
        return tuple(nudge(item, chance, numbers) if chance.random() < 0.3 else item for item in number)
    return chance.choice(numbers)
