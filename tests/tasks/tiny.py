"""Tiny models of each task with random weights, saved as users save them."""

import json

import torch
import transformers as hf
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

LABELS = ["cat", 'a "dog"', "chair"]
ENTITIES = ["O", "B-PLACE", "I-PLACE", "B-NAME"]
LONGEST = 64
_LAYERS = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 48}
_BOTH_HALVES = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 2, "encoder_ffn_dim": 48, "decoder_ffn_dim": 48}
_BOTH_HALVES |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
_RESNET = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1], "layer_type": "basic"}
_SPEECH_TOKENS = ["<|endoftext|>", "<|startoftranscript|>", "<|en|>", "<|de|>", "<|transcribe|>", "<|notimestamps|>"]


def _named(labels):
    return {"id2label": dict(enumerate(labels))}


def _model(kind, config, gain=1.5):
    """With weights large enough that the answer depends on the input."""
    torch.manual_seed(0)
    model = kind(config).eval().requires_grad_(False)
    for weight in model.parameters():
        if weight.dim() > 1:
            weight.normal_(0, gain * weight[0].numel() ** -0.5)
    return model


def _bytes(specials):
    """A tokenizer with a token for each byte, and then these."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({letter: number for number, letter in enumerate(alphabet)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(specials)
    return core


def _text_tokenizer():
    core = _bytes(["<pad>", "<s>", "</s>"])
    core.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", "<s> $A </s> $B:1 </s>:1", [("<s>", 257), ("</s>", 258)]
    )
    core.enable_padding(length=40)  # As sentence-transformers leaves it.
    names = ["input_ids", "token_type_ids", "attention_mask"]
    return hf.TokenizersBackend(tokenizer_object=core, pad_token="<pad>", model_input_names=names)


def _bert(kind, **settings):
    config = hf.BertConfig(vocab_size=259, pad_token_id=256, max_position_embeddings=LONGEST, **_LAYERS, **settings)
    return _model(kind, config), _text_tokenizer()


def classifier():
    processor = hf.ConvNextImageProcessor(size={"shortest_edge": 48}, crop_pct=0.875)
    return _model(hf.ResNetForImageClassification, hf.ResNetConfig(**_RESNET, **_named(LABELS)), 1), processor


def detector():
    backbone = hf.ResNetConfig(**_RESNET, out_features=["stage2"])
    sizes = _BOTH_HALVES | {"decoder_layers": 1, "num_queries": 6}
    model = _model(hf.DetrForObjectDetection, hf.DetrConfig(backbone_config=backbone, **sizes, **_named(LABELS)), 1)
    model.class_labels_classifier.bias[1] = 5
    return model, hf.DetrImageProcessor(size={"shortest_edge": 48, "longest_edge": 80})


def segmenter():
    sizes = {"num_encoder_blocks": 1, "depths": [1], "hidden_sizes": [16], "num_attention_heads": [1], "strides": [4]}
    config = hf.SegformerConfig(**sizes, sr_ratios=[2], patch_sizes=[7], mlp_ratios=[2], decoder_hidden_size=16)
    config.update(_named(LABELS))
    processor = hf.SegformerImageProcessor(size={"height": 64, "width": 64})
    return _model(hf.SegformerForSemanticSegmentation, config), processor


def depth():
    backbone = hf.Dinov2Config(
        **_LAYERS | {"num_hidden_layers": 2}, image_size=56, out_indices=[1, 2], reshape_hidden_states=False
    )
    sizes = {"reassemble_hidden_size": 32, "neck_hidden_sizes": [8, 8], "fusion_hidden_size": 8, "head_hidden_size": 8}
    config = hf.DepthAnythingConfig(backbone_config=backbone, reassemble_factors=[2, 1], **sizes)
    model = _model(hf.DepthAnythingForDepthEstimation, config, 1)
    model.head.conv3.weight.abs_()
    processor = hf.DPTImageProcessor(size={"height": 56, "width": 56}, keep_aspect_ratio=True, ensure_multiple_of=14)
    return model, processor


def sentiment():
    return _bert(hf.BertForSequenceClassification, **_named(LABELS))


def tagger():
    return _bert(hf.BertForTokenClassification, **_named(ENTITIES))


def reranker():
    return _bert(hf.BertForSequenceClassification, num_labels=1)


def masked():
    return _bert(hf.BertForMaskedLM)


class _SentenceModules:
    """The first token and the mean, a linear layer, and a norm."""

    def save_pretrained(self, folder):
        kinds = ["Transformer", "Pooling", "Dense", "Normalize"]
        dense = {"in_features": 64, "out_features": 8, "bias": False, "activation_function": "torch.nn.Tanh"}
        files = {
            "modules.json": [{"path": f"{n}_{x}" * bool(n), "type": f"models.{x}"} for n, x in enumerate(kinds)],
            "1_Pooling/config.json": {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": True},
            "2_Dense/config.json": dense,
            "sentence_bert_config.json": {"max_seq_length": 48, "do_lower_case": True},
            "config_sentence_transformers.json": {"prompts": {"query": "q: "}, "default_prompt_name": "query"},
        }
        for name, content in files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(json.dumps(content))
        save_file({"linear.weight": torch.randn(8, 64) / 8}, folder / "2_Dense/model.safetensors")


def embedder():
    return *_bert(hf.BertModel), _SentenceModules()


def rewriter():
    tokens = {"vocab_size": 259, "pad_token_id": 256, "bos_token_id": 257, "eos_token_id": 258}
    config = hf.BartConfig(**_BOTH_HALVES, **tokens, decoder_start_token_id=258, max_position_embeddings=LONGEST)
    config.tie_word_embeddings = False
    model = _model(hf.BartForConditionalGeneration, config)
    model.generation_config.update(forced_bos_token_id=257, max_length=24, no_repeat_ngram_size=2, num_beams=2)
    return model, _text_tokenizer()


def transcriber():
    """Its window is two seconds."""
    end, start, english, german, transcribe, untimed = range(256, 262)
    tokens = {"pad_token_id": end, "bos_token_id": end, "eos_token_id": end, "decoder_start_token_id": start}
    sizes = {"vocab_size": 262, "num_mel_bins": 16, "max_source_positions": 100, "max_target_positions": 24}
    config = hf.WhisperConfig(**_BOTH_HALVES, **tokens, **sizes, tie_word_embeddings=False)
    model = _model(hf.WhisperForConditionalGeneration, config)
    model.generation_config = hf.GenerationConfig(
        **tokens,
        is_multilingual=True,
        lang_to_id={"<|en|>": english, "<|de|>": german},
        task_to_id={"transcribe": transcribe},
        no_timestamps_token_id=untimed,
        suppress_tokens=[*range(32), *range(90, 256), *range(start, 262)],  # All but some of ASCII.
        begin_suppress_tokens=[end],
    )
    vocabulary = _bytes([]).get_vocab()
    tokenizer = hf.WhisperTokenizer(vocabulary | {_SPEECH_TOKENS[0]: end}, [], extra_special_tokens=_SPEECH_TOKENS[1:])
    return model, tokenizer, hf.WhisperFeatureExtractor(feature_size=16, chunk_length=2)


class _Letters:
    def save_pretrained(self, folder):
        file = folder / "vocab.json"
        file.write_text(json.dumps({x: n for n, x in enumerate(["<pad>", "<s>", "</s>", "<unk>", "|", *"AEÖNT"])}))
        hf.Wav2Vec2CTCTokenizer(str(file)).save_pretrained(folder)


def speller():
    convolutions = {"conv_dim": [8, 8, 8], "conv_stride": [5, 8, 8], "conv_kernel": [10, 8, 8]}
    config = hf.Wav2Vec2Config(
        **_LAYERS, **convolutions, vocab_size=10, num_conv_pos_embeddings=4, num_conv_pos_embedding_groups=2
    )
    return _model(hf.Wav2Vec2ForCTC, config), _Letters(), hf.Wav2Vec2FeatureExtractor()


TASKS = {
    classifier: "image-classification",
    detector: "object-detection",
    segmenter: "image-segmentation",
    depth: "depth-estimation",
    sentiment: "text-classification",
    tagger: "token-classification",
    embedder: "feature-extraction",
    reranker: "text-ranking",
    transcriber: "automatic-speech-recognition",
    speller: "automatic-speech-recognition",
    rewriter: "text2text-generation",
}


def saved(make, folder):
    folder = folder / make.__name__
    for part in make():
        part.save_pretrained(folder)
    return folder
