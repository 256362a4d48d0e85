"""How much of a gradient lies in a generator's tangent space (Peng et al. 2025, equation 3)."""

import warnings
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from mia_eval.support.batches import fit_batch, in_batches
from mia_eval.support.errors import InputError
from mia_eval.support.host import true_float32

Decode = Callable[[Tensor], Tensor]

_SMALLEST_SINGULAR_VALUE = 1e-6  # relative to the largest; below it a float32 Jacobian holds only rounding
_KEEPS_LESS = 3  # forward mode stores no activations, so it takes this many times a gradient's batch
_ROWS, _COLUMNS = 128, 2048


class TangentSpace:
    """The span of a generator's Jacobian at one latent, found in forward mode.

    With J as k×d, the score is the norm of the whitened Jg over that of g, so no d×k factorisation is needed. The
    Gram matrix squares J's condition number, which is why it is float64.
    """

    def __init__(self, decode: Decode, latent: Tensor, batch: int) -> None:
        def change(direction: Tensor) -> Tensor:
            return torch.func.jvp(decode, (latent[None],), (direction.view_as(latent)[None],))[1].flatten()

        def fill(part: slice) -> None:
            self.jacobian[part] = torch.vmap(change)(directions[part])

        directions = torch.eye(latent.numel()).to(latent)
        with torch.no_grad(), true_float32(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*torch.jit.script")  # torch's forward mode warns of its own insides
            self.jacobian = latent.new_empty(len(directions), decode(latent[None]).numel())
            list(in_batches(fill, len(directions), _KEEPS_LESS * batch))
        if self.jacobian.device.type == "mps":  # it has no float64
            self.jacobian = self.jacobian.cpu()
        gram = self.jacobian.new_zeros(latent.numel(), latent.numel(), dtype=torch.float64)
        for block in self._blocks():
            for start in range(0, len(block), _ROWS):  # eigh reads the lower triangle alone
                end = start + _ROWS
                gram[start:end, :end] += block[start:end] @ block[:end].T
        values, vectors = torch.linalg.eigh(gram)
        kept = values > _SMALLEST_SINGULAR_VALUE**2 * values[-1]
        self.whitening = vectors[:, kept] / values[kept].sqrt()
        self.rank, self.size = int(kept.sum()), self.jacobian.shape[1]

    def _blocks(self) -> Iterator[Tensor]:
        return (block.double() for block in self.jacobian.split(_COLUMNS, dim=1))

    def _coordinates(self, gradients: Tensor) -> tuple[Tensor, Tensor]:
        flat = gradients.detach().flatten(1).to(self.jacobian.device).double()
        parts = zip(flat.split(_COLUMNS, dim=1), self._blocks(), strict=True)
        return flat, torch.stack([part @ block.T for part, block in parts]).sum(0) @ self.whitening

    def score(self, gradients: Tensor) -> Tensor:
        """One value in [0, 1] a gradient, or NaN where it is zero."""
        flat, coordinates = self._coordinates(gradients)
        return (coordinates.norm(dim=1) / flat.norm(dim=1)).float().to(gradients.device)

    def project(self, gradients: Tensor) -> Tensor:
        weights = self._coordinates(gradients)[1] @ self.whitening.T
        return torch.cat([weights @ block for block in self._blocks()], dim=1).to(gradients).view(gradients.shape)


def alignment_score(decode: Decode, latents: Tensor, gradients: Tensor) -> Tensor:
    """The share of each gradient's length that lies in the tangent space of `decode` at its latent.

    A random direction scores about √(k/d), for k latent and d image values. A zero gradient scores NaN.
    """
    with torch.no_grad():
        expected = (len(latents), *decode(latents[:1]).shape[1:])
    if len(gradients) != len(latents) or gradients.numel() != torch.Size(expected).numel():
        raise InputError(
            f"The gradients have shape {tuple(gradients.shape)}, but the latents decode to {expected}.",
            "Give one gradient a latent, taken with respect to the image that `decode` returns.",
        )
    batch = fit_batch(decode, latents[:1])
    pairs = zip(latents.detach(), gradients, strict=True)
    return torch.cat([TangentSpace(decode, latent, batch).score(gradient[None]) for latent, gradient in pairs])
