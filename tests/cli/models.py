"""Small models, named on command lines as tests.cli.models:function."""

import torch
from torch import nn
from torch.export import Dim, export


def cnn():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4)
    return nn.Sequential(*layers).eval(), (torch.randn(2, 3, 8, 8),)


class Difference(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(4, 3)

    def forward(self, left, times, *, right):
        return self.project(left - right) * times


def difference():
    """Keyword inputs that must not be swapped, a number between them, and a dynamic batch."""
    torch.manual_seed(0)
    batch = Dim("batch", min=1, max=6)
    shapes = {"left": {0: batch}, "times": None, "right": {0: batch}}
    return export(Difference().eval(), (torch.randn(2, 4), 3), {"right": torch.randn(2, 4)}, dynamic_shapes=shapes)


class ErrorFunction(nn.Module):
    def forward(self, x):
        return x.sin().erf().relu()


def error_function():
    return ErrorFunction().eval(), torch.randn(2, 4)


class Unloadable(nn.Module):
    def forward(self, x):
        bent = x.sin().erf()
        values, indices = bent.median(1)
        return values.relu(), indices


def unloadable():
    return Unloadable().eval(), torch.randn(1, 2, 4, 4, 4)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        hidden = self.first(x).relu()
        gate = torch.sigmoid(hidden)
        return self.second(gate * hidden) + hidden


def gated():
    torch.manual_seed(0)
    return Gated().eval(), torch.randn(2, 4)


class Sensitive(nn.Sequential):
    def forward(self, x):
        return super().forward(x).sin()  # Bounded, so that an error is large beside the largest output.


@torch.no_grad()
def sensitive():
    """Standardized layers, like untrained ones with batch norms, amplify each rounding error."""
    torch.manual_seed(0)
    layers, x = nn.Sequential(), torch.randn(1024, 64)
    for _ in range(15):
        layer = nn.Linear(64, 64)
        deviation, mean = torch.std_mean(layer(layers(x)), 0)
        layer.weight.div_(deviation[:, None])
        layer.bias.sub_(mean).div_(deviation)
        layers.extend([layer, nn.ReLU()])
    return Sensitive(*layers).eval(), x


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.ones(4))
        self.project = nn.Linear(4, 4)

    def forward(self, x):
        self.total.add_(x.sum(0))
        return self.project(x.mul_(2)) + self.total
