"""Each task's preparation and decoding against transformers, in eager, where that costs little."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers as hf
from PIL import Image
from safetensors.torch import load_file

from tests.tasks import tiny
from xnnlower.hub.tasks import inputs, probing
from xnnlower.hub.tasks.exporting import Eager
from xnnlower.hub.tasks.forms import Medium, Task
from xnnlower.hub.tasks.resizing import Resizer
from xnnlower.hub.tasks.sources import Source, Wishes
from xnnlower.hub.tasks.table import entry_for
from xnnlower.judging import answers
from xnnlower.judging.answers import Agreement
from xnnlower.tools import ToolError


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def wrap(folder, **wishes):
    source = Source(str(folder), False)
    return entry_for(source, None).wrapped(source, Wishes(**wishes))


@pytest.mark.parametrize(("make", "task"), tiny.TASKS.items())
def test_answers_as_transformers_does(saved, make, task):
    wrapped = wrap(saved(make))
    form, app = wrapped.form, Eager(wrapped)
    assert form.task == task
    given = [inputs.read(x, form.task.medium, form.sample_rate, []) for x in inputs.built_in(form.task.medium)]
    is_frame = form.task.medium is Medium.PHOTOGRAPH
    given = [app.comparable(x, crops=True) for x in given]
    own, expected = list(map(app.answer, given)), list(map(wrapped.reference, given))
    assert all(answer.match(other).of for answer, other in zip(own, expected, strict=True)), "nothing is compared"
    agreement = Agreement.of(own, expected)
    assert agreement.share > 0.98 and agreement.error < (0.02 if is_frame else 1e-5)


@pytest.mark.parametrize(
    "processor",
    [
        hf.DeiTImageProcessor(size={"height": 40, "width": 40}, crop_size={"height": 32, "width": 32}),
        hf.MobileViTImageProcessor(size={"shortest_edge": 36}, crop_size={"height": 32, "width": 32}),  # Blue first.
        hf.ViTImageProcessorPil(size={"height": 24, "width": 40}, resample=Image.Resampling.LANCZOS),
        hf.LevitImageProcessor(size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32}),
    ],
    ids=lambda processor: type(processor).__name__,
)
def test_frames_of_any_size_get_the_processors_pixels(processor):
    resizer, photograph = Resizer(probing.recipe_of(processor, None)), inputs.built_in(Medium.PHOTOGRAPH)[0]
    for frame in (photograph, photograph[:397, :203], photograph[:20, :31]):
        (expected,) = processor(Image.fromarray(frame), return_tensors="pt").pixel_values
        levels = (resizer(torch.tensor(frame))["pixel_values"][0] - expected) / resizer.scales
        assert levels.abs().mean() < 0.5


def test_a_processor_that_does_more_is_refused():
    with pytest.raises(ToolError, match="does more than resize"):
        probing.recipe_of(hf.ZoeDepthImageProcessor(size={"height": 64, "width": 64}), (120, 160))


def test_a_frame_of_other_proportions_is_padded_as_transformers_pads_it(saved):
    wrapped, processor = wrap(saved(tiny.detector)), tiny.detector()[1]
    frame = inputs.built_in(Medium.PHOTOGRAPH)[0][:, :300]
    expected = processor(frame, size={"height": 48, "width": 36}, pad_size={"height": 48, "width": 64})
    prepared = wrapped.methods["forward"].module.preparation(torch.tensor(frame))
    assert torch.equal(prepared["pixel_mask"][0].long(), expected.pixel_mask[0])
    assert (prepared["pixel_values"][0] - expected.pixel_values[0]).abs().max() < 0.03
    app = Eager(wrapped)
    app.answer(frame)
    assert "--frame 300x400" in app.notes[0]


def test_boxes_are_in_the_pixels_of_a_photograph_that_had_to_shrink(saved):
    app, frame = Eager(wrap(saved(tiny.detector), frame=(120, 80))), inputs.built_in(Medium.PHOTOGRAPH)[0]
    large, small = app.answer(frame), app.answer(app.pieces(frame)[0][0])
    assert large.boxes[0].corners == pytest.approx([5 * x for x in small.boxes[0].corners])


def test_an_embedding_follows_the_modules_of_sentence_transformers(saved):
    folder, text = saved(tiny.embedder), "Owls " * 20
    model, tokenizer = tiny.embedder()[:2]
    (tokens,) = model(**tokenizer("q: " + text.lower(), truncation=True, max_length=48, return_tensors="pt"))[0]
    expected = (
        load_file(folder / "2_Dense/model.safetensors")["linear.weight"] @ torch.cat([tokens[0], tokens.mean(0)])
    ).tanh()
    app = Eager(wrap(folder))
    assert app.answer(text).embedding == pytest.approx((expected / expected.norm()).tolist(), abs=1e-6)
    assert app.notes == ["Read only the first 48 tokens of a longer text."]


def test_entities_are_found_past_the_longest_call(saved):
    text = "The train runs from Paris to Berlin. " * 6
    found = Eager(wrap(saved(tiny.tagger))).answer(text).entities
    assert found[-1].end > 3 * tiny.LONGEST
    assert all(entity.text == text[entity.start : entity.end] for entity in found)


@pytest.mark.parametrize(("language", "token"), [("de", 259), ("English", 258)])
def test_the_language_is_inside(saved, language, token):
    app = Eager(wrap(saved(tiny.transcriber), language=language))
    (encoded,) = app.call("encoder", np.zeros((1, 100, 1), np.float32))
    tokens = [token for _, token in app.steps(encoded)]
    assert tokens[:3] == [token, 260, 261] and tokens[-1] == 256
    assert set(tokens[3:-1]) <= set(range(32, 90))


def test_a_long_recording_is_cut_in_its_pauses(saved):
    app, samples = Eager(wrap(saved(tiny.transcriber))), np.ones(80_000, np.float32)
    samples[24_000:27_200] = samples[50_000:53_200] = 0
    assert [len(piece) for piece in app.stretches(samples)] == [25_600, 26_000, 28_400]


@pytest.mark.parametrize(
    ("make", "arguments", "message"),
    [
        (tiny.masked, [], "BertForMaskedLM, which names no task here; --task may be text-classification"),
        (tiny.masked, ["--task", "text-classification"], "not trained for this task"),
        (tiny.sentiment, ["--task", "object-detection"], "a bert model does not do object-detection"),
        (tiny.sentiment, ["--task", "text-ranking"], "a reranker gives one score, and it gives 3"),
        (tiny.sentiment, ["--frame", "640x480"], "--frame does not apply"),
        (tiny.sentiment, ["--max-length", "65"], "from 8 to 64"),
        (tiny.sentiment, ["--quantize", "auto"], "give at least 8 with --calibration"),
        (tiny.sentiment, ["--quantize", "dynamic", "--calibration", "none.txt"], "there is no file none.txt"),
        (tiny.sentiment, ["--min-agreement", "0.9"], "--quantize auto"),
        (tiny.classifier, ["--inputs", "a cat"], "there is no file a cat; this model takes a photograph"),
        (tiny.transcriber, ["--language", "Welsh"], "no language 'Welsh'; it has de, en"),
        (tiny.transcriber, ["--max-new-tokens", "25"], "has 24 positions"),
        (tiny.speller, ["--language", "de"], "--language does not apply"),
    ],
)
def test_refusals(xnnlower, tmp_path, saved, make, arguments, message):
    assert message in xnnlower("export", saved(make), "-o", "m.pte", *arguments).error
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("make", "file", "change", "message"),
    [
        (tiny.speller, "preprocessor_config.json", {"feature_extractor_type": "ASTFeatureExtractor"}, "neither"),
        (tiny.embedder, "1_Pooling/config.json", {"include_prompt": False}, "leaves out the tokens of its prompt"),
        (tiny.sentiment, "config.json", {"quantization_config": {"quant_method": "gptq"}}, "quantized already"),
    ],
)
def test_what_would_answer_otherwise_is_refused(tmp_path, saved, make, file, change, message):
    path = shutil.copytree(saved(make), tmp_path / "model") / file
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(ToolError, match=message):
        wrap(tmp_path / "model")


def test_a_masked_model_can_embed(saved):
    source = Source(str(saved(tiny.masked)), False)
    wrapped = entry_for(source, Task.EMBEDDING).wrapped(source, Wishes())
    assert Eager(wrapped).answer("Owls").match(wrapped.reference("Owls")).error < 1e-5


def test_a_decoder_goes_to_llm(xnnlower, monkeypatch, tmp_path):
    hf.LlamaConfig(architectures=["LlamaForCausalLM"]).save_pretrained(tmp_path / "llama")

    def llm(model, output, *, context, quantize, **_):
        raise ToolError(f"llm got {model}, {context} and {quantize}")

    monkeypatch.setattr("xnnlower.tools.llm", llm, raising=False)
    command = "export", "llama", "-o", "m.pte"
    assert "llm got llama, 64 and int8" in xnnlower(*command, "--max-length", 64, "--quantize", "dynamic").error
    assert "takes no --tune; see `xnnlower llm`" in xnnlower(*command, "--tune").error


def test_measures():
    assert answers.Words("the cat sat down").match(answers.Words("a cat sat")) == (2, 4, 0.5)
    cat, moved = (answers.Box("cat", 0.9, [left, 0, left + 10, 10]) for left in (0, 5))
    doubtful = answers.Box("dog", 0.6, [0, 0, 10, 10])
    assert answers.Boxes([cat, doubtful]).match(answers.Boxes([cat])) == (2, 2, 0)
    assert answers.Boxes([cat]).match(answers.Boxes([moved, doubtful])) == pytest.approx((0, 2, 2 / 3))
    first, second = (answers.Classes([answers.Label(a, 0.7), answers.Label(b, 0.3)]) for a, b in ("ab", "ba"))
    assert first.match(second).same == 0
