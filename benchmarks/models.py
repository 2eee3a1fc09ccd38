"""Real architectures with seeded weights. Speed does not depend on what the weights were trained to."""

import functools

import torch
import torchvision
import transformers
from torch import nn


class HiddenStates(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.model(*inputs).last_hidden_state


class Level(nn.Module):
    """One level of a U-Net, around the narrower ones, with the group norms and SiLU of diffusion models."""

    def __init__(self, channels: int, width: int, *deeper: int) -> None:
        super().__init__()
        self.enter = self._block(channels, width)
        self.inner = Level(width, *deeper) if deeper else None
        self.leave = self._block(width + deeper[0], width) if deeper else None

    @staticmethod
    def _block(channels: int, width: int) -> nn.Module:
        return nn.Sequential(nn.Conv2d(channels, width, 3, padding=1), nn.GroupNorm(4, width), nn.SiLU())

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.enter(x)
        if self.inner is None:
            return x
        coarse = self.inner(nn.functional.max_pool2d(x, 2))
        return self.leave(torch.cat([x, nn.functional.interpolate(coarse, scale_factor=2)], 1))


def _classifier(name: str, size: int = 224, **options):
    model = torchvision.models.get_model(name, **options)
    # Untrained batch norms let activations fade until nothing is left to compare.
    with torch.no_grad():
        torch.optim.swa_utils.update_bn([torch.randn(4, 3, size, size)], model)
    return model, (torch.randn(1, 3, size, size),)


def _unet():
    return nn.Sequential(Level(3, 16, 32, 64), nn.Conv2d(16, 4, 1)), (torch.randn(1, 3, 128, 128),)


def _text():
    return torch.randint(1000, (1, 128)), (torch.arange(128) < 100).long()[None]


def _minilm():
    config = transformers.BertConfig(hidden_size=384, intermediate_size=1536, num_hidden_layers=6)
    return HiddenStates(transformers.BertModel(config, False)), _text()


def _vit_tiny():
    config = transformers.ViTConfig(hidden_size=192, intermediate_size=768, num_attention_heads=3)
    return HiddenStates(transformers.ViTModel(config, False)), (torch.randn(1, 3, 224, 224),)


def _whisper_tiny():
    return HiddenStates(transformers.WhisperModel(transformers.WhisperConfig()).encoder), (torch.randn(1, 80, 3000),)


def _llama():
    """Four layers of SmolLM2-135M, reading a prompt."""
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3}
    config = transformers.LlamaConfig(
        vocab_size=1000, hidden_size=576, intermediate_size=1536, num_hidden_layers=4, use_cache=False, **heads
    )
    return HiddenStates(transformers.LlamaModel(config)), _text()


_CLASSIFIERS = "resnet18 mobilenet_v2 mobilenet_v3_small efficientnet_b0 squeezenet1_1 shufflenet_v2_x1_0 densenet121"
_PLAIN_INCEPTION = {"aux_logits": False, "init_weights": False}
MODELS = {
    **{name: functools.partial(_classifier, name) for name in _CLASSIFIERS.split()},
    "googlenet": functools.partial(_classifier, "googlenet", **_PLAIN_INCEPTION),
    "inception_v3": functools.partial(_classifier, "inception_v3", 299, **_PLAIN_INCEPTION),
    "convnext_tiny": functools.partial(_classifier, "convnext_tiny"),
    "swin_t": functools.partial(_classifier, "swin_t"),
    "unet": _unet,
    "vit_tiny": _vit_tiny,
    "minilm_l6": _minilm,
    "whisper_tiny_encoder": _whisper_tiny,
    "llama_4_layers": _llama,
}


def build(name: str) -> tuple[nn.Module, tuple[torch.Tensor, ...]]:
    torch.manual_seed(0)
    model, inputs = MODELS[name]()
    return model.eval(), inputs
