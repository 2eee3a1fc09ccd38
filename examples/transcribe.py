"""Whisper-tiny from a waveform to text: one file with two methods, run as Android and iOS run it.

python examples/transcribe.py [speech.wav]    Without a file, espeak-ng speaks a sentence.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from scipy import signal
from scipy.io import wavfile
from torch import nn
from torch.nn import functional
from transformers import WhisperForConditionalGeneration, WhisperProcessor

from xnnlower import tools
from xnnlower.stock import runtime as stock_runtime

NAME = "openai/whisper-tiny"
RATE, SAMPLES, LONGEST = 16_000, 480_000, 224
SENTENCE = "The weather is cold today, so we will stay at home and read a good book by the fire."


class CachedLayer(nn.Module):
    """A decoder layer that takes one token at a time."""

    def __init__(self, layer: nn.Module, frames: int) -> None:
        super().__init__()
        self.layer, self.heads, width = layer, layer.self_attn.num_heads, layer.self_attn.head_dim
        for name, length in (("keys", LONGEST), ("values", LONGEST), ("heard_keys", frames), ("heard_values", frames)):
            self.register_buffer(name, torch.zeros(1, self.heads, length, width))

    def hear(self, audio: torch.Tensor) -> None:
        self.heard_keys.copy_(self._split(self.layer.encoder_attn.k_proj(audio)))
        self.heard_values.copy_(self._split(self.layer.encoder_attn.v_proj(audio)))

    def forward(self, x: torch.Tensor, position: torch.Tensor, seen: torch.Tensor) -> torch.Tensor:
        layer = self.layer
        normed = layer.self_attn_layer_norm(x)
        self.keys.index_copy_(2, position, self._split(layer.self_attn.k_proj(normed)))
        self.values.index_copy_(2, position, self._split(layer.self_attn.v_proj(normed)))
        x = x + self._attend(layer.self_attn, normed, self.keys, self.values, seen)
        x = x + self._attend(layer.encoder_attn, layer.encoder_attn_layer_norm(x), self.heard_keys, self.heard_values)
        return x + layer.fc2(layer.activation_fn(layer.fc1(layer.final_layer_norm(x))))

    def _attend(self, attention: nn.Module, x: torch.Tensor, *keys_values_mask: torch.Tensor) -> torch.Tensor:
        mixed = functional.scaled_dot_product_attention(self._split(attention.q_proj(x)), *keys_values_mask)
        return attention.out_proj(mixed.transpose(1, 2).flatten(2))

    def _split(self, x: torch.Tensor) -> torch.Tensor:
        return x.unflatten(2, (self.heads, -1)).transpose(1, 2)


class Transcriber(nn.Module):
    def __init__(self, whisper: WhisperForConditionalGeneration, processor: WhisperProcessor) -> None:
        super().__init__()
        features, decoder = processor.feature_extractor, whisper.model.decoder
        self.encoder, self.hop = whisper.model.encoder, features.hop_length
        self.tokens, self.norm = decoder.embed_tokens, decoder.layer_norm
        self.positions = nn.Embedding.from_pretrained(decoder.embed_positions.weight[:LONGEST].clone())
        self.layers = nn.ModuleList(CachedLayer(each, whisper.config.max_source_positions) for each in decoder.layers)
        self.register_buffer("window", torch.hann_window(features.n_fft))
        self.register_buffer("mel_bank", torch.from_numpy(features.mel_filters.T.copy()).float())
        self.eval().requires_grad_(False)

    def encode(self, waveform: torch.Tensor) -> torch.Tensor:
        spectrum = torch.stft(waveform, len(self.window), self.hop, window=self.window, return_complex=True)
        mels = (self.mel_bank @ spectrum[..., :-1].abs() ** 2).clamp(min=1e-10).log10()
        audio = self.encoder((torch.maximum(mels, mels.max() - 8) + 4) / 4).last_hidden_state
        for layer in self.layers:
            layer.hear(audio)
        return audio

    def decode(self, token: torch.Tensor, position: torch.Tensor) -> torch.Tensor:
        x, seen = self.tokens(token) + self.positions(position), torch.arange(LONGEST)[None] <= position
        for layer in self.layers:
            x = layer(x, position, seen)
        return functional.linear(self.norm(x), self.tokens.weight)[0, 0]

    def methods(self) -> dict:
        step = torch.zeros(1, 1, dtype=torch.int64), torch.zeros(1, dtype=torch.int64)
        return {"encode": (self.encode, (torch.randn(1, SAMPLES) / 10,)), "decode": (self.decode, step)}


def pretrained() -> tuple[WhisperForConditionalGeneration, WhisperProcessor]:
    return WhisperForConditionalGeneration.from_pretrained(NAME).eval(), WhisperProcessor.from_pretrained(NAME)


def read_speech(path: Path) -> np.ndarray:
    """One channel at 16 kHz, of 30 seconds at most."""
    rate, samples = wavfile.read(path)
    mono = samples.reshape(len(samples), -1).mean(1)
    mono -= mono.mean()
    return signal.resample_poly(mono / max(np.abs(mono).max(), 1e-9), RATE, rate)[:SAMPLES].astype(np.float32)


def transcribe(path: Path, speech: np.ndarray, prompt: list[int], end: int) -> list[int]:
    module = stock_runtime.load_module(path)
    waveform = functional.pad(torch.from_numpy(speech), (0, SAMPLES - len(speech)))[None]
    # The buffers that both methods use come after encode's own result, and after decode's own arguments.
    _, *heard = module.run_method("encode", [waveform])
    tokens = list(prompt)
    for position in range(LONGEST):
        (logits,) = module.run_method("decode", [torch.tensor([[tokens[position]]]), torch.tensor([position]), *heard])
        if position == len(tokens) - 1:
            tokens.append(int(logits[: end + 1].argmax()))  # Control tokens and timestamps come after `end`.
            if tokens[-1] == end:
                break
    return tokens


@torch.no_grad()
def main() -> int:
    whisper, processor = pretrained()
    tokenizer = processor.tokenizer
    prompt = tokenizer.convert_tokens_to_ids(["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"])
    with tempfile.TemporaryDirectory() as folder:
        path, wave = Path(folder, "whisper.pte"), Path(sys.argv[1]) if sys.argv[1:] else Path(folder, "speech.wav")
        if not sys.argv[1:]:
            subprocess.run(["espeak-ng", "-s", "140", "-w", wave, SENTENCE], check=True)
        speech = read_speech(wave)
        report = tools.lower(Transcriber(whisper, processor).methods(), path, state="passed")
        ours = transcribe(path, speech, prompt, tokenizer.eos_token_id)
    features = processor(speech, sampling_rate=RATE, return_tensors="pt").input_features
    (original,) = whisper.generate(features, language="en", task="transcribe", suppress_tokens=[])
    texts = [tokenizer.decode(tokens, skip_special_tokens=True).strip() for tokens in (ours, original)]
    print(f"The file has {report.bytes / 1e6:.0f} MB.\nstock runtime: {texts[0]}\ntransformers:  {texts[1]}")
    return texts[0] != texts[1]


if __name__ == "__main__":
    sys.exit(main())
