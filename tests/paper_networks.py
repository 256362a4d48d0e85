"""The papers' networks and InsightFace's, written from their descriptions at a small width, to be saved and read."""

import torch
from torch import nn
from torch.nn import functional as F

WIDTHS = (8, 12, 16, 20)


def conv(inputs, outputs, kernel=3, stride=1):
    return nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)


def stages(units):
    inputs = WIDTHS[0]
    for width, count in zip(WIDTHS, units, strict=True):
        yield [(inputs, width, 2)] + [(width, width, 1)] * (count - 1)
        inputs = width


class IRUnit(nn.Module):
    def __init__(self, inputs, width, stride):
        super().__init__()
        self.stride = stride
        if inputs != width:
            self.shortcut_layer = nn.Sequential(conv(inputs, width, 1, stride), nn.BatchNorm2d(width))
        self.res_layer = nn.Sequential(
            nn.BatchNorm2d(inputs),
            conv(inputs, width),
            nn.PReLU(width),
            conv(width, width, 3, stride),
            nn.BatchNorm2d(width),
        )

    def forward(self, x):
        shortcut = self.shortcut_layer(x) if hasattr(self, "shortcut_layer") else x[..., :: self.stride, :: self.stride]
        return self.res_layer(x) + shortcut


class IR(nn.Module):
    def __init__(self, units, size):
        super().__init__()
        self.feature = nn.Module()
        self.feature.input_layer = nn.Sequential(conv(3, 8), nn.BatchNorm2d(8), nn.PReLU(8))
        self.feature.body = nn.Sequential(*(IRUnit(*unit) for stage in stages(units) for unit in stage))
        output = nn.Sequential(
            nn.BatchNorm2d(20), nn.Dropout(), nn.Flatten(), nn.Linear(20 * (size // 16) ** 2, 32), nn.BatchNorm1d(32)
        )
        (self if size == 64 else self.feature).output_layer = output
        self.fc_layer = nn.Linear(32, 7)

    def forward(self, x):
        output = getattr(self, "output_layer", None) or self.feature.output_layer
        return self.fc_layer(output(self.feature.body(self.feature.input_layer(x))))


class VGG16(nn.Module):
    def __init__(self, in_stages):
        super().__init__()
        blocks, inputs = [], 3
        for count in (2, 2, 3, 3, 3):
            blocks.append([])
            for _ in range(count):
                blocks[-1] += [nn.Conv2d(inputs, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()]
                inputs = 8
            blocks[-1].append(nn.MaxPool2d(2))
        parts = {f"layer{n}": block for n, block in enumerate(blocks, 1)}
        for name, layers in (parts if in_stages else {"feature": [one for block in blocks for one in block]}).items():
            self.add_module(name, nn.Sequential(*layers))
        self.bn, self.fc_layer = nn.BatchNorm1d(32), nn.Linear(32, 7)

    def forward(self, x):
        for block in list(self.children())[:-2]:
            x = block(x)
        return self.fc_layer(self.bn(x.flatten(1)))


class IBlock(nn.Module):
    def __init__(self, inputs, width, stride):
        super().__init__()
        self.bn1, self.conv1, self.bn2 = nn.BatchNorm2d(inputs), conv(inputs, width), nn.BatchNorm2d(width)
        self.prelu, self.conv2, self.bn3 = nn.PReLU(width), conv(width, width, 3, stride), nn.BatchNorm2d(width)
        self.downsample = nn.Sequential(conv(inputs, width, 1, 2), nn.BatchNorm2d(width)) if stride == 2 else None

    def forward(self, x):
        out = self.bn3(self.conv2(self.prelu(self.bn2(self.conv1(self.bn1(x))))))
        return out + (self.downsample(x) if self.downsample else x)


class IResNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.bn1, self.prelu = conv(3, 8), nn.BatchNorm2d(8), nn.PReLU(8)
        for number, stage in enumerate(stages((2, 2, 2, 2)), 1):
            self.add_module(f"layer{number}", nn.Sequential(*(IBlock(*unit) for unit in stage)))
        self.bn2, self.fc, self.features = nn.BatchNorm2d(20), nn.Linear(20 * 49, 32), nn.BatchNorm1d(32)

    def forward(self, x):
        x = self.layer4(self.layer3(self.layer2(self.layer1(self.prelu(self.bn1(self.conv1(x)))))))
        return self.features(self.fc(torch.flatten(self.bn2(x), 1)))


def cosines(embeddings, centres):
    return F.normalize(embeddings) @ F.normalize(centres).T
