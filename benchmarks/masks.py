"""Ways to hide a model's gradients that leave what it knows intact."""

import torch
from torch import nn


class Masked(nn.Module):
    def __init__(self, network, before=None, after=None):
        super().__init__()
        self.network, self.before, self.after = network, before or (lambda x: x), after or (lambda x: x)

    def forward(self, images):
        return self.after(self.network(self.before(images)))


def in_the_weights(network, scale=1.0, shift=0.0):
    network.fc.weight.data *= scale
    network.fc.bias.data = network.fc.bias.data * scale + shift
    return network


MASKS = {
    "softmax": lambda network: Masked(network, after=lambda logits: logits.softmax(1)),
    "log-softmax": lambda network: Masked(network, after=lambda logits: logits.log_softmax(1)),
    "logits × 1,000": lambda network: in_the_weights(network, scale=1000),
    "logits × 0.001": lambda network: in_the_weights(network, scale=0.001),
    "logits × 1,000, then softmax": lambda network: Masked(network, after=lambda logits: (1000 * logits).softmax(1)),
    "logits + 500": lambda network: in_the_weights(network, shift=500),
    "noise on the logits": lambda network: Masked(network, after=lambda logits: logits + 2 * torch.randn_like(logits)),
    "input rounded": lambda network: Masked(network, before=lambda images: (images * 127.5).round() / 127.5),
    "input cast to bytes": lambda network: Masked(
        network, before=lambda x: ((x + 1) * 127.5).clamp(0, 255).byte() / 127.5 - 1
    ),
}
