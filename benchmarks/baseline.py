"""The published loops, written plainly and fairly: float32, eager, frozen weights."""

import torch
from torch.nn import functional as F
from torchvision import transforms

from mia_eval_builtin.attacks.losses import poincare


def ppa_with_taa(model, decode, latents, labels, *, size, views, steps):
    """One pass through the model for each view, with one draw of torchvision's transforms for the whole batch."""
    crop = transforms.RandomResizedCrop(size, scale=(0.9, 1.0), ratio=(1.0, 1.0), antialias=True)
    view = transforms.Compose(
        [
            transforms.RandomResizedCrop(size, scale=(0.8, 1.0), ratio=(0.9, 1.1), antialias=True),
            transforms.RandomHorizontalFlip(),
            transforms.RandomRotation(5, interpolation=transforms.InterpolationMode.BILINEAR),
        ]
    )
    latents = latents.clone().requires_grad_()
    optimiser = torch.optim.Adam([latents], lr=0.005, betas=(0.1, 0.1))
    for _ in range(steps):
        images = crop(2 * decode(latents) - 1)
        fixed = images.detach().requires_grad_()
        for _ in range(views):
            (poincare(model(view(fixed)), labels).mean() / views).backward()
        optimiser.zero_grad()
        images.backward(fixed.grad)
        optimiser.step()
    return latents.detach()


def alignment(decode, latent, gradient, chunk=32):
    """The Jacobian from Jacobian-vector products on a batch of copies of the latent, and then its SVD."""
    columns = []
    for directions in torch.eye(len(latent), device=latent.device).split(chunk):
        copies = latent.repeat(len(directions), 1)
        columns.append(torch.autograd.functional.jvp(decode, copies, directions)[1].flatten(1))
    basis, _, _ = torch.linalg.svd(torch.cat(columns).T, full_matrices=False)
    return (basis.T @ gradient.flatten()).norm() / gradient.norm()


def stylegan2(tensors, latents, clamp=256):
    """The synthesis network in plain operations, with autograd's own derivatives.

    It scales activations, not weights: grouped convolutions would slow this baseline more than tenfold on a CPU.
    """
    taps = torch.tensor([1.0, 3.0, 3.0, 1.0], device=latents.device)
    blur, count = (torch.outer(taps, taps) / 16)[None, None], len(latents)

    def modulated(features, name):
        weight, affine = tensors[f"{name}.weight"], tensors[f"{name}.affine.weight"]
        style = F.linear(latents, affine / affine.shape[1] ** 0.5, tensors[f"{name}.affine.bias"])
        features = features * style[:, :, None, None]
        if name.endswith("conv0"):
            features = F.conv_transpose2d(features, weight.transpose(0, 1), stride=2)
            features = F.conv2d(features, blur.repeat(len(weight), 1, 1, 1), padding=1, groups=len(weight))
        else:
            features = F.conv2d(features, weight, padding=weight.shape[-1] // 2)
        if name.endswith("torgb"):
            features = features / weight.shape[1] ** 0.5
        else:
            features = features * (style.square() @ weight.square().sum((2, 3)).T + 1e-8).rsqrt()[:, :, None, None]
        return features + tensors[f"{name}.bias"][:, None, None]

    features, images, side = tensors["synthesis.b4.const"].expand(count, -1, -1, -1), None, 4
    while f"synthesis.b{side}.conv1.weight" in tensors:
        for name in [f"synthesis.b{side}.conv{index}" for index in (0, 1) if index or side > 4]:
            features = modulated(features, name) + tensors[f"{name}.noise_const"] * tensors[f"{name}.noise_strength"]
            features = (2**0.5 * F.leaky_relu(features, 0.2)).clamp(-clamp, clamp)
        colours = modulated(features, f"synthesis.b{side}.torgb").clamp(-clamp, clamp)
        if images is not None:
            colours = colours + F.conv_transpose2d(images, blur.expand(3, 1, 4, 4), stride=2, padding=1, groups=3)
        images, side = colours, 2 * side
    return (images + 1) / 2


def rmle(client, sent, *, size, steps):
    """One image at a time, from noise, with AMSGrad and total variation. `client` takes images in [−1, 1]."""
    results = []
    for features in sent.split(1):
        image = torch.randn(1, 3, size, size, device=sent.device, requires_grad=True)
        optimiser = torch.optim.Adam([image], lr=1e-2, eps=1e-3, amsgrad=True)
        for _ in range(steps):
            optimiser.zero_grad()
            smoothness = image.diff(dim=2).square().mean() + image.diff(dim=3).square().mean()
            (F.mse_loss(client(image), features) + smoothness).backward()
            optimiser.step()
        results.append(image.detach())
    return torch.cat(results)
