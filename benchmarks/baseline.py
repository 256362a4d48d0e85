"""The published loops, written plainly and fairly: float32, eager, frozen weights, and the same generator as ours."""

import torch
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
