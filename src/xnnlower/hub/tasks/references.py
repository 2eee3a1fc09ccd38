"""What transformers answers, which a file is checked against."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

from xnnlower.hub.tasks.answering import SHOWN_LABELS, THRESHOLD
from xnnlower.hub.tasks.forms import Form, Task
from xnnlower.hub.tasks.inputs import Given
from xnnlower.hub.tasks.pooling import Pooling
from xnnlower.hub.tasks.sources import Source
from xnnlower.judging import answers

Reference = Callable[[Given], answers.Answer]


def on_frames(form: Form, model: Any, processor: Any) -> Reference:
    pipeline = _pipeline(form.task, model, image_processor=processor)

    def answer(frame: np.ndarray) -> answers.Answer:
        image = Image.fromarray(frame)
        if form.task is Task.DETECTION:
            # The pipeline would cut the corners to whole pixels.
            outputs = model(**processor(images=[image], return_tensors="pt"))
            (found,) = processor.post_process_object_detection(outputs, THRESHOLD, [frame.shape[:2]])
            rows = zip(*(found[key].tolist() for key in ("labels", "scores", "boxes")), strict=True)
            return answers.Boxes([answers.Box(form.labels[label], *rest) for label, *rest in rows])
        if form.task is Task.SEGMENTATION:
            outputs = model(**processor(images=[image], return_tensors="pt"))
            (classes,) = processor.post_process_semantic_segmentation(outputs, target_sizes=[frame.shape[:2]])
            return answers.Segments.of(classes.numpy(), form.labels)
        if form.task is Task.DEPTH:
            return answers.Depth.of(pipeline()(image)["predicted_depth"].numpy())
        return _classes(pipeline()(image, top_k=SHOWN_LABELS))

    return answer


def on_texts(form: Form, model: Any, tokenizer: Any) -> Reference:
    is_by_token = form.task is Task.TOKEN_CLASSIFICATION
    pipeline = _pipeline(form.task if is_by_token else Task.TEXT_CLASSIFICATION, model, tokenizer=tokenizer)
    tokenizer.model_max_length = form.max_shape[1]

    def answer(given: Given) -> answers.Answer:
        if is_by_token:
            found = pipeline()(given, aggregation_strategy="simple")
            return answers.Entities(
                [answers.Entity(x["entity_group"], float(x["score"]), x["word"], x["start"], x["end"]) for x in found]
            )
        if form.task is Task.RERANKING:
            (only,) = pipeline()({"text": given[0], "text_pair": given[1]}, top_k=1, truncation=True)
            return answers.Relevance(only["score"])
        return _classes(pipeline()(given, top_k=SHOWN_LABELS, truncation=True))

    return answer


def embedding(form: Form, model: Any, tokenizer: Any, pooling: Pooling) -> Reference:
    """transformers has no pooling, so that is the file's own."""
    pipeline = _pipeline(form.task, model, tokenizer=tokenizer)
    tokenizer.model_max_length = form.max_shape[1]

    def answer(text: str) -> answers.Answer:
        text = (form.prompt or "") + text
        (tokens,) = pipeline()(text.lower() if pooling.lowers_case else text, truncation=True, return_tensors=True)
        return answers.Embedding(pooling.module(tokens).tolist())

    return answer


def transcript(model: Any, source: Source, options: dict[str, Any]) -> Reference:
    pipeline = _pipeline(Task.SPEECH, model, tokenizer=source.tokenizer, feature_extractor=source.feature_extractor)
    arguments = {"generate_kwargs": options} if options else {}
    return lambda samples: answers.Words(pipeline()(samples, **arguments)["text"].strip())


def rewriting(form: Form, model: Any, tokenizer: Any, options: dict[str, Any]) -> Reference:
    """transformers has no pipeline for this."""

    def answer(text: str) -> answers.Answer:
        tokens = torch.tensor([tokenizer(text, truncation=True, max_length=form.max_shape[1])["input_ids"]])
        (written,) = model.generate(tokens, attention_mask=torch.ones_like(tokens), **options)
        shown = tokenizer.decode(written[1:], skip_special_tokens=True, clean_up_tokenization_spaces=False)
        return answers.Words(shown.strip())

    return answer


def _pipeline(task: Any, model: Any, **parts: Any) -> Callable[[], Any]:
    """Made on first use, since an export without a check needs none."""
    return functools.cache(lambda: transformers.pipeline(task.value, model, device="cpu", **parts))


def _classes(found: list[dict[str, Any]]) -> answers.Classes:
    return answers.Classes([answers.Label(each["label"], each["score"]) for each in found])
