"""Real architectures with seeded weights. Speed does not depend on what the weights were trained to."""

import functools

import torch
import torchvision
import transformers


class HiddenStates(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.model(*inputs).last_hidden_state


def _classifier(name: str):
    model = torchvision.models.get_model(name)
    # Untrained batch norms let activations fade until nothing is left to compare.
    with torch.no_grad():
        torch.optim.swa_utils.update_bn([torch.randn(2, 3, 224, 224)], model)
    return model, (torch.randn(1, 3, 224, 224),)


def _minilm():
    config = transformers.BertConfig(hidden_size=384, intermediate_size=1536, num_hidden_layers=6)
    mask = (torch.arange(128) < 100).long()[None]
    return HiddenStates(transformers.BertModel(config, False)), (torch.randint(1000, (1, 128)), mask)


def _whisper_tiny():
    return HiddenStates(transformers.WhisperModel(transformers.WhisperConfig()).encoder), (torch.randn(1, 80, 3000),)


MODELS = {
    **{name: functools.partial(_classifier, name) for name in ("resnet18", "mobilenet_v2", "convnext_tiny")},
    "minilm_l6": _minilm,
    "whisper_tiny_encoder": _whisper_tiny,
}


def build(name: str) -> tuple[torch.nn.Module, tuple[torch.Tensor, ...]]:
    torch.manual_seed(0)
    model, inputs = MODELS[name]()
    return model.eval(), inputs
