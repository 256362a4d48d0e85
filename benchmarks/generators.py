"""StyleGAN2 generators with random weights, which cost what trained ones do."""

import torch

from mia_eval_builtin.priors.stylegan2_network import Parameters


def random_stylegan2(resolution, *, channel_base=32768, width=512):
    rng, tensors = torch.Generator().manual_seed(0), {}

    def normal(*shape):
        return torch.randn(shape, generator=rng)

    def modulated(name, outputs, inputs, kernel):
        tensors[f"{name}.weight"] = normal(outputs, inputs, kernel, kernel)
        tensors[f"{name}.bias"] = 0.1 * normal(outputs)
        tensors[f"{name}.affine.weight"] = normal(inputs, width)
        tensors[f"{name}.affine.bias"] = torch.ones(inputs)

    for index in range(8):
        tensors[f"mapping.fc{index}.weight"] = 100 * normal(width, width)
        tensors[f"mapping.fc{index}.bias"] = torch.zeros(width)
    inputs = min(channel_base // 4, 512)
    tensors["synthesis.b4.const"] = normal(inputs, 4, 4)
    for side in (2**power for power in range(2, resolution.bit_length())):
        outputs = min(channel_base // side, 512)
        for layer in ("conv0", "conv1") if side > 4 else ("conv1",):
            name = f"synthesis.b{side}.{layer}"
            modulated(name, outputs, inputs, 3)
            tensors[f"{name}.noise_const"], tensors[f"{name}.noise_strength"] = normal(side, side), torch.tensor(0.1)
            inputs = outputs
        modulated(f"synthesis.b{side}.torgb", 3, outputs, 1)
    return Parameters(tensors, clamp=256)
