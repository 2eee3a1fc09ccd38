"""What `bench` and `profile` do with a language model's file, whose time depends on the tokens and their position."""

import dataclasses
import os
from collections.abc import Mapping

from xnnlower import runtime
from xnnlower.hub.decoders.files import LanguageModel
from xnnlower.loading.pte_files import reading_files
from xnnlower.runtime.memory import Data
from xnnlower.runtime.profiler import profile_model
from xnnlower.runtime.tensors import is_constant, plausible_inputs
from xnnlower.serialization.blob import read_blob
from xnnlower.serialization.graph import Shape
from xnnlower.serialization.program import XNNPACK_BACKEND, Dynamism, KernelCall, Method, Tensor
from xnnlower.serialization.pte import read_pte
from xnnlower.stock.process import StockProcess
from xnnlower.support.errors import ToolError
from xnnlower.support.files import FilePath
from xnnlower.support.report import Progress, Report

PHASES = ("decode", "prompt")
_PROMPT, _DEPTHS, _STEPS = 512, (16, 1024), 16


@dataclasses.dataclass(frozen=True)
class Speed:
    phase: str  # "prompt" or "decode".
    tokens: int
    after: int  # The tokens that were in the cache already.
    tokens_per_second: float


@dataclasses.dataclass(frozen=True)
class LlmBenchmark(Report):
    path: str
    threads: int
    speeds: list[Speed]


def bench_language_model(pte: FilePath, threads: int, runs: int, progress: Progress) -> LlmBenchmark:
    with reading_files():
        model = LanguageModel.of(read_pte(pte))
    if model is None:
        raise ToolError(f"{pte} is not a language model; for any other, give `bench` the model, or use `profile`")
    progress(f"Timing {runs} runs of each")
    length, steps = min(_PROMPT, model.context), min(_STEPS, model.context // 2)
    depths = sorted({min(depth, model.context - steps) for depth in _DEPTHS})
    prompt = [(start, min(model.chunk, length - start)) for start in range(0, length, model.chunk)]
    decoding = [[(depth + step, 1) for step in range(steps)] for depth in depths]
    first, *rest = _seconds(pte, model, [prompt, *decoding], threads, runs)
    speeds = [Speed("decode", steps, depth, steps / seconds) for depth, seconds in zip(depths, rest, strict=True)]
    return LlmBenchmark(os.fspath(pte), threads, [Speed("prompt", length, 0, length / first), *speeds], notes=[])


def profile_language_model(
    pte: FilePath, model: LanguageModel, phase: str, threads: int, runs: int, notes: list[str]
) -> list[runtime.OperatorProfile]:
    """The delegates' operators in one call: of one token, or of a whole chunk of a prompt."""
    if phase not in PHASES:
        raise ToolError(f"phase must be {' or '.join(PHASES)}, not {phase!r}")
    tokens, program = 1 if phase == "decode" else model.chunk, read_pte(pte)
    method, depth = program.methods["forward"], min(max(_DEPTHS), model.context - tokens)
    rows = _profile_delegates(method, program.named_data, _Call(tokens, depth, model.chunk), threads, runs)
    empty, filled = _seconds(pte, model, [[(0, tokens)], [(depth, tokens)]], threads, runs)
    what = "decoding one token" if phase == "decode" else f"{tokens} tokens of a prompt"
    other = "; --phase prompt times a prompt" * (phase == "decode")
    notes.append(f"These are the delegates' operators, for {what} after {depth}{other}.")
    if "aten::nonzero.out" in method.operators:
        notes.append("Here every expert gets every token. In a real call, each gets only its own.")
    notes.append(
        f"On ExecuTorch's runtime, the whole call takes {1000 * empty:.3f} ms with an empty cache, and "
        f"{1000 * filled:.3f} ms after {depth} tokens."
    )
    return rows


def _seconds(
    pte: FilePath, model: LanguageModel, phases: list[list[tuple[int, int]]], threads: int, runs: int
) -> list[float]:
    from xnnlower.hub.decoders import sessions  # It imports torch.

    with StockProcess(threads) as process:
        return process.call("apply", sessions.seconds_of_calls, os.path.abspath(pte), model.chunk, phases, runs)


@dataclasses.dataclass(frozen=True)
class _Call:
    tokens: int
    after: int
    chunk: int


def _profile_delegates(
    method: Method, named_data: Mapping[str, Data], step: _Call, threads: int, runs: int
) -> list[runtime.OperatorProfile]:
    """All delegates run in turn, as in the real call, so that none finds its weights still in the CPU's cache."""
    calls = [call for call in method.delegate_calls if call.delegate.backend == XNNPACK_BACKEND]
    inputs: dict[int, Tensor] = {}
    made: set[int] = set()
    # The filled part of a cache is the result of an `empty`.
    views = (x for x in method.instructions if isinstance(x, KernelCall) and x.operator == "aten::empty.out")
    caches = {view.sizes[0] for call in views if isinstance(view := method.values[call.arguments[-1]], Tensor)}
    for call in calls:
        graph = read_blob(call.delegate.blob)
        for position, value_id in graph.inputs.items():
            index = call.arguments[position]
            tensor = method.values[index]
            if isinstance(tensor, Tensor) and not is_constant(tensor) and index not in made:
                inputs[index] = _in_call(tensor, graph.values[value_id].dims, step, caches)
        made.update(call.arguments[position] for position in graph.outputs)
    alone = dataclasses.replace(method, inputs=tuple(inputs), outputs=(), instructions=tuple(calls))
    with runtime.Model(alone, named_data, threads, profile=True) as loaded:
        return profile_model(loaded, plausible_inputs(inputs.values()), runs)


def _in_call(tensor: Tensor, example: Shape, step: _Call, caches: set[int]) -> Tensor:
    """A file does not say which axis varies. It has the bounds, and a delegate has the sizes of some example."""
    axes = [axis for axis, size in enumerate(example) if size != tensor.sizes[axis]]
    if not axes and tensor.dynamism is not Dynamism.STATIC:  # The example was a whole chunk.
        axes = [axis for axis, bound in enumerate(tensor.sizes) if bound % step.chunk == 0][:1]

    def size(bound: int) -> int:
        return min(step.after + step.tokens, bound) if bound in caches else max(bound * step.tokens // step.chunk, 1)

    sizes = (size(bound) if axis in axes else bound for axis, bound in enumerate(tensor.sizes))
    return dataclasses.replace(tensor, sizes=tuple(sizes))
