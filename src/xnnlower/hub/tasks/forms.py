"""What a task's .pte says of itself, in constant methods. Imports no torch."""

from __future__ import annotations

import dataclasses
import enum
import typing
from collections.abc import Mapping
from typing import Any

from xnnlower.serialization.program import Program
from xnnlower.support.errors import ToolError

# The names that ExecuTorch's speech runner calls. A file for any other task has `forward` alone.
ENCODER, DECODER = "encoder", "text_decoder"
SMALLEST_SIDE, LARGEST_SIDE = 16, 2048  # Of a frame that a file takes.


class Medium(enum.StrEnum):
    PHOTOGRAPH = "photograph"
    RECORDING = "recording"
    TEXT = "text"
    PAIR = "query and document"


class Task(enum.StrEnum):
    """Named as on the Hugging Face hub."""

    IMAGE_CLASSIFICATION = "image-classification"
    DETECTION = "object-detection"
    SEGMENTATION = "image-segmentation"
    DEPTH = "depth-estimation"
    TEXT_CLASSIFICATION = "text-classification"
    TOKEN_CLASSIFICATION = "token-classification"
    EMBEDDING = "feature-extraction"
    RERANKING = "text-ranking"
    SPEECH = "automatic-speech-recognition"
    TEXT_TO_TEXT = "text2text-generation"
    GENERATION = "text-generation"

    @property
    def medium(self) -> Medium:
        if self in (Task.IMAGE_CLASSIFICATION, Task.DETECTION, Task.SEGMENTATION, Task.DEPTH):
            return Medium.PHOTOGRAPH
        return {Task.SPEECH: Medium.RECORDING, Task.RERANKING: Medium.PAIR}.get(self, Medium.TEXT)

    @staticmethod
    def named(name: str) -> Task:
        if name not in list(Task):
            raise ToolError(f"the task must be one of {', '.join(Task)}, not {name!r}")
        return Task(name)


@dataclasses.dataclass(frozen=True)
class Form:
    """Each field that is set is the constant method `get_` and its name."""

    task: Task
    min_shape: list[int]  # Of the first input.
    max_shape: list[int]
    labels: list[str] = dataclasses.field(default_factory=list)
    # A height and a width, if the file is made for frames of one shape.
    best_frame: list[int] = dataclasses.field(default_factory=list)
    sample_rate: int | None = None
    prompt: str | None = None  # Goes before the text.
    takes_token_types: bool | None = None
    eos_ids: list[int] = dataclasses.field(default_factory=list)
    max_new_tokens: int | None = None  # The calls of the decoder, the last of which gives an end token.

    @staticmethod
    def of(program: Program) -> Form | None:
        """None for a file that `export` did not write."""
        values: dict[str, Any] = {}
        for name, kind in typing.get_type_hints(Form).items():
            if method := program.methods.get(f"get_{name}"):
                results = [method.values[index] for index in method.outputs]
                values[name] = results if typing.get_origin(kind) is list else results[0]
        if not values.keys() >= {"task", "min_shape", "max_shape"}:
            return None
        return Form(Task.named(values.pop("task")), **values)

    def constant_methods(self) -> Mapping[str, Any]:
        values = vars(self) | {"task": self.task.value}
        return {f"get_{name}": value for name, value in values.items() if value not in (None, [])}

    def suits(self, frame_shape: tuple[int, ...]) -> bool:
        """Whether the file prepares such a frame as the model's processor would, to within a few pixels."""
        best = self.best_frame
        return not best or abs(frame_shape[0] * best[1] / (frame_shape[1] * best[0]) - 1) < 0.003
