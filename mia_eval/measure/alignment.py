"""How much of a gradient lies in a generator's tangent space (Peng et al. 2025, equation 3)."""

import warnings
from collections.abc import Callable, Iterator
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional as F

from mia_eval.contracts.framing import FramedPrior
from mia_eval.support.batches import fit_batch, in_batches
from mia_eval.support.errors import InputError
from mia_eval.support.heap import holding_memory
from mia_eval.support.precision import true_float32
from mia_eval.support.rehearsal import rehearsed

Decode = Callable[[Tensor], Tensor]

_SMALLEST_SINGULAR_VALUE = 1e-6  # relative to the largest; below it a float32 Jacobian holds only rounding
_FEWEST_TANGENTS = 4  # each pass also draws the image, and forward mode stores no activations
_ROWS, _COLUMNS = 128, 2048
_MOST_BYTES, _MOST_LATENTS = 1 << 30, 1024  # a Jacobian that is past both is not formed
_WINDOW, _TOLERANCE = 3, 2e-3  # conjugate gradients stop when so many rounds add this share of the squared score


def _pushed(decode: Decode, latents: Tensor, directions: Tensor) -> Tensor:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*torch.jit.script")  # torch's forward mode warns of its own insides
        return torch.func.jvp(decode, (latents,), (directions.view_as(latents),))[1].flatten(1)


class TangentSpace:
    """The span of a generator's Jacobian at one latent, found in forward mode.

    With J as k×d, the projection goes through the Gram matrix, so no d×k factorisation is needed. That squares J's
    condition number, which is why it is float64.
    """

    def __init__(self, decode: Decode, latent: Tensor, batch: int) -> None:
        def fill(part: slice) -> None:
            self.jacobian[part] = torch.vmap(lambda one: _pushed(decode, latent[None], one)[0])(directions[part])

        directions = torch.eye(latent.numel()).to(latent)
        self.jacobian = latent.new_empty(len(directions), decode(latent[None]).numel())
        list(in_batches(fill, len(directions), max(batch, _FEWEST_TANGENTS)))
        if self.jacobian.device.type == "mps":  # it has no float64
            self.jacobian = self.jacobian.cpu()
        gram = self.jacobian.new_zeros(latent.numel(), latent.numel(), dtype=torch.float64)
        for block in self._blocks():
            for start in range(0, len(block), _ROWS):  # eigh reads the lower triangle alone
                end = start + _ROWS
                gram[start:end, :end] += block[start:end] @ block[:end].T
        values, vectors = torch.linalg.eigh(gram)
        kept = values > _SMALLEST_SINGULAR_VALUE**2 * values[-1]
        self.whitening, self.rank = vectors[:, kept] / values[kept].sqrt(), int(kept.sum())
        self._device = latent.device

    def _blocks(self) -> Iterator[Tensor]:
        return (block.double() for block in self.jacobian.split(_COLUMNS, dim=1))

    @cached_property
    def basis(self) -> Tensor:
        """Orthonormal rows, which repay their cost where one space serves many gradients."""
        return torch.cat([(self.whitening.T @ block).float() for block in self._blocks()], dim=1).to(self._device)

    def project(self, gradients: Tensor) -> Tensor:
        parts = zip(gradients.to(self.jacobian.device).double().split(_COLUMNS, dim=1), self._blocks(), strict=True)
        weights = torch.stack([part @ block.T for part, block in parts]).sum(0) @ self.whitening @ self.whitening.T
        return torch.cat([weights @ block for block in self._blocks()], dim=1).to(gradients)


class Tangents:
    """Projects gradients on a generator's tangent spaces, at any number of latents.

    A Jacobian that is too large to hold is never formed. Conjugate gradients then approach the score from below.
    """

    def __init__(self, decode: Decode, batch: int, *, is_linear: bool = False, matrix_free: bool = False) -> None:
        self.decode, self.batch, self.is_linear, self.matrix_free = decode, batch, is_linear, matrix_free
        self.rank = 0  # at the first latent
        self._only: TangentSpace | None = None

    @classmethod
    def of(cls, prior: FramedPrior) -> Tangents:
        return cls(prior.decode, prior.batch, is_linear=prior.source.is_linear)

    def score(self, latents: Tensor, gradients: Tensor) -> Tensor:
        """One value in [0, 1] a gradient, or NaN where it is zero."""
        flat = gradients.detach().flatten(1)
        flat = flat / flat.abs().amax(1, keepdim=True)  # a confident model's gradient can be too small to square
        return self.project(latents, flat.nan_to_num()).norm(dim=1) / flat.norm(dim=1)

    @torch.no_grad()
    def project(self, latents: Tensor, gradients: Tensor) -> Tensor:
        """Row i is projected at `latents[i]`. Rows with the same latent should stand together, to share a Jacobian."""
        with true_float32(), holding_memory():
            return self._project(latents.detach(), gradients.detach().flatten(1).float()).view(gradients.shape)

    def _project(self, latents: Tensor, gradients: Tensor) -> Tensor:
        if self.is_linear:
            self._only = self._only or TangentSpace(self.decode, latents[0], self.batch)
            self.rank = self._only.rank
            return gradients @ self._only.basis.T @ self._only.basis
        count = latents[0].numel()
        if self.matrix_free or (count > _MOST_LATENTS and 4 * count * gradients.shape[1] > _MOST_BYTES):
            self.rank = count
            parts = in_batches(lambda part: self._solved(latents[part], gradients[part]), len(latents), self.batch)
            return torch.cat(list(parts))
        found, (distinct, counts) = [], latents.cpu().unique_consecutive(dim=0, return_counts=True)
        for latent, own in zip(distinct.to(latents), gradients.split(counts.tolist()), strict=True):
            space = TangentSpace(self.decode, latent, self.batch)
            found.append(space.project(own))
            self.rank = self.rank or space.rank
        return torch.cat(found)

    def _solved(self, latents: Tensor, gradients: Tensor) -> Tensor:
        """Least squares by conjugate gradients, with each slope made orthogonal to the earlier ones."""
        leaves = latents.clone().requires_grad_()
        with torch.enable_grad():
            images = self.decode(leaves).flatten(1)
        residual, slopes, gains = F.normalize(gradients, eps=1e-30), list[Tensor](), list[Tensor]()
        found, direction, energy = torch.zeros_like(gradients), torch.zeros_like(latents).flatten(1), None
        for _ in rehearsed(range(latents[0].numel())):
            slope = torch.autograd.grad(images, leaves, residual, retain_graph=True)[0].flatten(1)
            if slopes:
                earlier = torch.stack(slopes, dim=1)
                slope = slope - (earlier.mT @ (earlier @ slope[..., None]))[..., 0]
            before, energy = energy, slope.square().sum(1, keepdim=True).clamp_min(1e-30)
            direction = slope if before is None else slope + energy / before * direction
            slopes.append(slope / energy.sqrt())
            change = F.normalize(_pushed(self.decode, latents, direction), eps=1e-30)
            length = (change * residual).sum(1, keepdim=True)
            found, residual = found + length * change, residual - length * change
            gains.append(length[:, 0].square())
            if (torch.stack(gains[-_WINDOW:]).sum(0) <= _TOLERANCE * found.square().sum(1)).all():
                break
        return found * gradients.norm(dim=1, keepdim=True)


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
    return Tangents(decode, fit_batch(decode, latents[:1])).score(latents, gradients)
