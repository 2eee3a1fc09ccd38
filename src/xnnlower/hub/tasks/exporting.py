"""From a wrapped model to what the pipeline takes: programs, calibration samples, a metric and a last check."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch.export import ExportedProgram

from xnnlower.hub.tasks.answering import App
from xnnlower.hub.tasks.attention import use_own_attention
from xnnlower.hub.tasks.forms import DECODER, ENCODER, Medium, Task
from xnnlower.hub.tasks.inputs import Given
from xnnlower.hub.tasks.wrapped import Wrapped
from xnnlower.judging.answers import Agreement
from xnnlower.loading.programs import slots_of
from xnnlower.quantization.measuring.accuracy import Metric, Results
from xnnlower.support.errors import ToolError, failing_as
from xnnlower.support.tensors import to_torch

# Each of a decoder's samples holds a cache and the encoder's result, so few are kept.
_DECODED_INPUTS, _STEPS_OF_EACH = 12, 12


class Eager(App):
    """The app, on the modules that the file is made of."""

    def __init__(self, wrapped: Wrapped) -> None:
        super().__init__(wrapped.form, self._call, wrapped.tokenizer)
        self._wrapped = wrapped

    @torch.no_grad()
    def programs(self, example: Given) -> dict[str, ExportedProgram]:
        """The pipeline checks each on its example, so those are real."""
        use_own_attention(self._wrapped.model)
        examples = {name: samples[0] for name, samples in self.samples([example], steps=1).items()}
        programs = {}
        for name, method in self._wrapped.methods.items():
            for buffer in method.module.buffers(recurse=False):  # The caches, which the file would store.
                buffer.zero_()
            arguments = tuple(map(_traceable, examples[name], method.sizes))
            with failing_as("torch.export can't trace the model"):
                programs[name] = torch.export.export(method.module.eval(), arguments, dynamic_shapes=method.sizes)
        first = slots_of(next(iter(programs.values())))[0]
        if not first.takes(self.form.max_shape):
            raise ToolError(f"the model's code depends on its input's size, so a trace takes only {first.shape_text}")
        return programs

    def samples(self, inputs: Sequence[Given], steps: int = _STEPS_OF_EACH) -> dict[str, list[list[np.ndarray]]]:
        """Each method's arguments. The decoder's are in the order of its calls."""
        first = [arguments for given in inputs for arguments in self.pieces(given)]
        if DECODER not in self._wrapped.methods:
            return {"forward": first}
        encoded = (self.call(ENCODER, *arguments)[0] for arguments in first[:_DECODED_INPUTS])
        later = [arguments for each in encoded for arguments, _ in itertools.islice(self.steps(each), steps)]
        return {ENCODER: first, DECODER: later}

    def metric(self) -> Metric:
        """The task's own measure. An encoder's results are judged by the words that the float decoder makes of them."""
        known: dict[int, tuple[Any, Any]] = {}

        def expected_answer(results: Sequence[Any]) -> Any:
            # The search asks again and again. Keeping the array keeps its id from being used for another.
            if id(results[0]) not in known:
                known[id(results[0])] = results[0], self.read(results)
            return known[id(results[0])][1]

        def share(results: Results, expected: Results) -> float:
            if self.form.max_new_tokens and expected[0][0].shape[:2] == (1, 1):  # The logits of one step.
                return float(np.mean([a[0].argmax() == b[0].argmax() for a, b in zip(results, expected, strict=True)]))
            return Agreement.of(list(map(self.read, results)), list(map(expected_answer, expected))).share

        return share

    def comparable(self, given: Given, crops: bool) -> Given:
        """As much of it as the file takes at once, since transformers has its own ways with the rest.

        With `crops`, a frame of other proportions than the file is made for gives its middle.
        """
        form = self.form
        if form.task.medium is Medium.PHOTOGRAPH:
            if form.best_frame and (crops or form.suits(given.shape)):
                return np.asarray(ImageOps.fit(Image.fromarray(given), (form.best_frame[1], form.best_frame[0])))
            return self.pieces(given)[0][0]
        if form.task.medium is Medium.RECORDING:
            return self.pieces(given)[0][0].ravel()
        if form.task is Task.TOKEN_CLASSIFICATION:
            return given[: max(end for _, end in self.tokenizer.encode(given).offsets)]
        return given

    @torch.no_grad()
    def _call(self, method: str, *arrays: np.ndarray) -> list[np.ndarray]:
        with failing_as("the model fails in eager PyTorch"):
            results = self._wrapped.methods[method].module(*map(to_torch, arrays))
        return [result.numpy() for result in (results if isinstance(results, tuple) else [results])]


def _traceable(example: np.ndarray, varying_axes: Any) -> torch.Tensor:
    """A trace takes a size of 1 for a constant."""
    repeats = [2 if size == 1 and axis in (varying_axes or ()) else 1 for axis, size in enumerate(example.shape)]
    return to_torch(np.tile(example, repeats))
