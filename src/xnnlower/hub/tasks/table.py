"""Each task's kinds of model and what wraps them, and which of them a configuration names."""

import dataclasses
from collections.abc import Callable
from typing import Any

import transformers

from xnnlower.hub.tasks import ctc, reading, vision, writing
from xnnlower.hub.tasks.forms import Task
from xnnlower.hub.tasks.pooling import has_pooling
from xnnlower.hub.tasks.sources import Source, Wishes
from xnnlower.hub.tasks.wrapped import Wrapped
from xnnlower.support.errors import ToolError


@dataclasses.dataclass(frozen=True)
class Entry:
    task: Task
    auto_class: str  # transformers' name for it.
    wrap: Callable[[Task, Any, Source, Wishes], Wrapped] | None  # None is for `llm`.
    wishes: tuple[str, ...] = ()  # Those that it can follow.

    def wrapped(self, source: Source, wishes: Wishes) -> Wrapped:
        assert self.wrap is not None
        return self.wrap(self.task, getattr(transformers, self.auto_class), source, wishes)

    def class_names(self, config: Any) -> list[str]:
        """Of the models that it would make of this configuration."""
        if remote := getattr(config, "auto_map", {}).get(self.auto_class):
            return [remote.rpartition(".")[2]]
        classes = getattr(transformers, self.auto_class)._model_mapping.get(type(config), ())
        return [each.__name__ for each in (classes if isinstance(classes, tuple | list) else [classes])]


_FRAME, _TOKENS, _WRITING = ("frame",), ("max_length",), ("language", "max_new_tokens")
# Where several fit a configuration, the first is taken.
_ENTRIES = [
    Entry(Task.IMAGE_CLASSIFICATION, "AutoModelForImageClassification", vision.wrap, _FRAME),
    Entry(Task.DETECTION, "AutoModelForObjectDetection", vision.wrap, _FRAME),
    Entry(Task.SEGMENTATION, "AutoModelForSemanticSegmentation", vision.wrap, _FRAME),
    Entry(Task.DEPTH, "AutoModelForDepthEstimation", vision.wrap, _FRAME),
    Entry(Task.TEXT_CLASSIFICATION, "AutoModelForSequenceClassification", reading.wrap_classifier, _TOKENS),
    Entry(Task.RERANKING, "AutoModelForSequenceClassification", reading.wrap_classifier, _TOKENS),
    Entry(Task.TOKEN_CLASSIFICATION, "AutoModelForTokenClassification", reading.wrap_classifier, _TOKENS),
    Entry(Task.SPEECH, "AutoModelForCTC", ctc.wrap),
    Entry(Task.SPEECH, "AutoModelForSpeechSeq2Seq", writing.wrap, _WRITING),
    Entry(Task.TEXT_TO_TEXT, "AutoModelForSeq2SeqLM", writing.wrap, ("max_length", "max_new_tokens")),
    Entry(Task.GENERATION, "AutoModelForCausalLM", None, _TOKENS),
    Entry(Task.GENERATION, "AutoModelForImageTextToText", None, _TOKENS),
    Entry(Task.EMBEDDING, "AutoModelForTextEncoding", reading.wrap_embedder, _TOKENS),
    Entry(Task.EMBEDDING, "AutoModel", reading.wrap_embedder, _TOKENS),
]
_GENERATION = next(entry for entry in _ENTRIES if entry.task is Task.GENERATION)


def entry_for(source: Source, task: Task | None) -> Entry:
    # An adapter has no configuration of its own, and only `llm` takes one.
    if task is Task.GENERATION or (source.file("adapter_config.json") and not source.file("config.json")):
        return _GENERATION
    config = source.config
    possible = [entry for entry in _ENTRIES if entry.class_names(config) and _suits(entry, config)]
    entry = next((x for x in possible if x.task is (task or _task_of(source, possible))), None)
    if entry is None:
        raise source.refusal(f"a {config.model_type} model does not do {task or Task.EMBEDDING}")
    if entry.wrap and getattr(config, "quantization_config", None):
        raise source.refusal("it is quantized already; give the model that it was made from")
    return entry


def _suits(entry: Entry, config: Any) -> bool:
    """transformers' widest classes also take models that these tasks can't feed."""
    if entry.auto_class == "AutoModel":
        model = transformers.AutoModel._model_mapping.get(type(config), None)
        takes_text = getattr(model, "main_input_name", "input_ids") == "input_ids" and not config.sub_configs
        return takes_text and not config.is_encoder_decoder
    return entry.task is not Task.GENERATION or not config.is_encoder_decoder


def _task_of(source: Source, possible: list[Entry]) -> Task:
    config, saved = source.config, source.config.architectures or []
    if has_pooling(source):
        return Task.EMBEDDING
    tasks = list(dict.fromkeys(entry.task for entry in possible))
    named = [entry.task for entry in possible if set(saved) & set(entry.class_names(config))]
    if Task.RERANKING in named and config.num_labels == 1 and config.problem_type != "regression":
        return Task.RERANKING
    if named or (len(tasks) == 1 and not saved):
        return (named or tasks)[0]
    kind = saved[0] if saved else f"{config.model_type} model"
    if not tasks:
        raise source.refusal(f"a {kind} does none of the tasks that `xnnlower export --help` lists")
    raise ToolError(f"{source.name} is a {kind}, which names no task here; --task may be {', '.join(tasks)}")
