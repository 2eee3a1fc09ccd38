"""Models that see images, on ExecuTorch's multimodal runner. `make test-llm` runs them."""

import pytest
import transformers
from PIL import Image
from skimage import data

from tests.llm import tiny
from xnnlower import tools
from xnnlower.support.errors import ToolError

pytestmark = pytest.mark.usefixtures("shared_child")
TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {% for part in message.content %}"
    "{{ 'MARKER' if part.type == 'image' else part.text }}{% endfor %}<turn>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
VISION = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION |= {"image_size": 64, "patch_size": 8, "initializer_range": 0.2}


def gemma(tokenizer):
    """An image's positions see each other, within a window that is shorter than it."""
    names = {"boi_token": "<boi>", "eoi_token": "<eoi>", "image_token": "<image>"}
    tokenizer = type(tokenizer)(
        tokenizer_object=tokenizer.backend_tokenizer, eos_token="<end>", extra_special_tokens=names
    )
    pictures = transformers.Gemma3ImageProcessor(size={"height": 64, "width": 64})
    processor = transformers.Gemma3Processor(pictures, tokenizer, TEMPLATE.replace("MARKER", "<boi>"), 16)
    text = tiny.decoder("gemma3_text", vocab_size=len(tokenizer), sliding_window=12).config.to_dict()
    ids = {f"{name}_index": getattr(tokenizer, f"{name}_id") for name in names}
    return transformers.Gemma3Config(text_config=text, vision_config=VISION, mm_tokens_per_image=16, **ids), processor


def smol(tokenizer):
    pictures = transformers.Idefics3ImageProcessor(size={"longest_edge": 256}, max_image_size={"longest_edge": 64})
    processor = transformers.Idefics3Processor(pictures, tokenizer, 16, TEMPLATE.replace("MARKER", "<image>"))
    text = tiny.decoder("llama", vocab_size=len(tokenizer), num_hidden_layers=1).config.to_dict()
    token = tokenizer.convert_tokens_to_ids("<image>")
    return transformers.Idefics3Config(text_config=text, vision_config=VISION, image_token_id=token), processor


def saved(family, folder):
    config, processor = family(tiny.tokenizer())
    model = transformers.AutoModelForImageTextToText.from_config(config).eval().requires_grad_(False)
    for weight in (weight for weight in model.parameters() if weight.dim() == 2):
        weight.normal_(std=0.15)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model, processor


def test_the_answer_is_that_of_transformers(tmp_path):
    model, processor = saved(gemma, tmp_path / "model")
    report = tools.llm(tmp_path / "model", tmp_path / "model.pte", quantize="none")
    assert report.image_closeness.divergence < 1e-3 and not report.requirements.shared_state
    pictures = [Image.fromarray(data.astronaut()), Image.fromarray(data.rocket())]
    for number, picture in enumerate(pictures):
        picture.save(tmp_path / f"{number}.png")
    chat = [{"role": "user", "content": [{"type": "image"}] * 2 + [{"type": "text", "text": "Which is older?"}]}]
    prompt = processor.apply_chat_template(chat, add_generation_prompt=True)
    inputs = processor(text=[prompt], images=[pictures], add_special_tokens=False, return_tensors="pt")
    expected = model.generate(**inputs, max_new_tokens=8, do_sample=False)[0].tolist()
    images = [tmp_path / "0.png", tmp_path / "1.png"]
    first, second = tools.generate(report.path, ["Which is older?", "Why?"], image=images, max_tokens=8).turns
    assert first.given + first.tokens == expected and len(second.tokens) == 8
    assert len(tools.generate(report.path, "No picture.", max_tokens=3).tokens) == 3


def test_a_quantized_file_takes_any_picture(tmp_path, xnnlower):
    saved(smol, tmp_path / "model")
    report = tools.llm(tmp_path / "model", tmp_path / "model.pte")
    assert 0 < report.image_closeness.divergence < 0.05
    assert {layer.bits for layer in report.layers if layer.reason == "the vision tower"} == {8}
    for size in ((3, 900), (3000, 2200)):
        Image.fromarray(data.rocket()).resize(size).save(tmp_path / "picture.jpg")
        answer = xnnlower("generate", report.path, "What?", "--image", "picture.jpg", "--max-tokens", 2, "--json").json
        assert len(answer["tokens"]) == 2
    with pytest.raises(ToolError, match="missing"):
        tools.generate(report.path, "What?", image="missing.png")
