"""Common architectures with seeded random weights. Given NAME DTYPE DEVICE FILE, it exports one as ONNX."""

import sys
from typing import Any

import timm
import timm.utils
import torch
from torch import nn
from torch.nn import functional

TOKENS, HEADS, LAYERS = 128, 12, 6
ENCODER_WIDTHS = {"bert": 768, "minilm": 384}


class EncoderLayer(nn.Module):  # type: ignore[misc]
    """A layer of BERT."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.projections = nn.ModuleList(nn.Linear(width, width) for _ in range(3))
        self.merge = nn.Linear(width, width)
        self.feed = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))

    def forward(self, x: Any) -> Any:
        heads = (project(x).view(len(x), TOKENS, HEADS, -1).transpose(1, 2) for project in self.projections)
        attended = functional.scaled_dot_product_attention(*heads).transpose(1, 2).reshape(x.shape)
        x = self.norms[0](x + self.merge(attended))
        return self.norms[1](x + self.feed(x))


def make(name: str, dtype: str, device: str = "cpu") -> tuple[Any, Any]:
    """The model and an input for it. Any other name than ours is timm's. `resnet50@32` has a batch of 32."""
    name, _, batch = name.partition("@")
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    shape: tuple[int, ...]
    if width := ENCODER_WIDTHS.get(name):
        model, shape = nn.Sequential(*(EncoderLayer(width) for _ in range(LAYERS))), (TOKENS, width)
    elif name == "policy":
        hidden = [layer for pair in ((48, 512), (512, 256), (256, 128)) for layer in (nn.Linear(*pair), nn.SiLU())]
        model, shape = nn.Sequential(*hidden, nn.Linear(128, 12), nn.Tanh()), (48,)
    else:
        model = timm.create_model(name)
        shape = model.pretrained_cfg["input_size"]
    # Biases and scales start as zeros and ones, which an exporter would share or drop.
    for vector in (parameter for parameter in model.parameters() if parameter.squeeze().ndim == 1):
        vector += 0.05 * torch.randn_like(vector)
    model = timm.utils.reparameterize_model(model.eval())
    x = torch.randn(int(batch or 1), *shape)
    return model.to(device, getattr(torch, dtype)), x.to(device, getattr(torch, dtype))


if __name__ == "__main__":
    network, example = make(*sys.argv[1:4])
    torch.onnx.export(network, (example,), sys.argv[4], input_names=["x"], opset_version=17, dynamo=False)
