"""dlib's face embedder as a PyTorch module, read from dlib's own file.

The file is a run of tagged layers. Only the parameter tensors are needed, since the network's shape is fixed.
"""

import re

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

_WIDTHS = (32, 64, 128, 256, 256)
_BLOCKS = (3, 4, 3, 3, 1)
_MEAN = (122.782, 117.001, 104.298)
_TAG = re.compile(rb"\x01\x05con_4|\x01\x07affine_|\x01\x04fc_2")


def _parameters(data: bytes) -> list[Tensor]:
    """Each layer's parameters, flat, from the input upwards."""
    tensors, position = [], 0

    def integer() -> int:
        nonlocal position
        start = position + 1
        position = start + (data[position] & 0x0F)  # the first byte holds the length
        return int.from_bytes(data[start:position], "little")

    while tag := _TAG.search(data, position):
        position = tag.end()
        if tag[0].endswith(b"fc_2"):
            integer(), integer()  # its numbers of outputs and inputs come first
        _version, *shape = (integer() for _ in range(5))
        values = np.frombuffer(data, "<f4", int(np.prod(shape)), position)
        position += values.nbytes
        tensors.append(torch.tensor(values))
    return tensors


class DlibNetwork(nn.Module):
    """A 29-layer residual network from 150×150 faces to 128 numbers."""

    def __init__(self, data: bytes) -> None:
        super().__init__()
        *layers, projection = _parameters(data)
        if len(layers) != 2 * (1 + 2 * sum(_BLOCKS)):
            raise ValueError("it has another number of layers")
        pairs = zip(layers[::2], layers[1::2], strict=True)

        def convolution(inputs: int, outputs: int, kernel: int, stride: int) -> nn.Conv2d:
            filters, affine = next(pairs)
            gain, shift = affine.view(2, outputs)
            layer = nn.Conv2d(inputs, outputs, kernel, stride, padding=int(stride == 1), device="meta")
            layer.weight = nn.Parameter(filters[:-outputs].view(layer.weight.shape) * gain[:, None, None, None])
            layer.bias = nn.Parameter(filters[-outputs:] * gain + shift)
            return layer

        width = _WIDTHS[0]
        self.stem = convolution(3, width, 7, 2)
        self.blocks = nn.ModuleList()
        for level, (outputs, count) in enumerate(zip(_WIDTHS, _BLOCKS, strict=True)):
            for index in range(count):
                first = convolution(width, outputs, 3, 2 if level and not index else 1)
                self.blocks.append(nn.Sequential(first, nn.ReLU(), convolution(outputs, outputs, 3, 1)))
                width = outputs
        self.projection = nn.Parameter(projection.view(width, 128))

    def forward(self, images: Tensor) -> Tensor:
        features = (images * 255 - images.new_tensor(_MEAN)[:, None, None]) / 256
        features = F.max_pool2d(self.stem(features).relu(), 3, 2)
        for block in self.blocks:
            branch = block(features)
            if branch.shape != features.shape:  # dlib adds unequal tensors by padding both with zeros
                features = F.avg_pool2d(features, 2)
                rim = features.shape[-1] - branch.shape[-1]
                features = F.pad(features, (0, 0, 0, 0, 0, branch.shape[1] - features.shape[1]))
                branch = F.pad(branch, (0, rim, 0, rim))
            features = (features + branch).relu()
        return features.mean((2, 3)) @ self.projection
