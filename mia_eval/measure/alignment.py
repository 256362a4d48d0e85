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
from mia_eval.support.host import true_float32
from mia_eval.support.rehearsal import rehearsed

Decode = Callable[[Tensor], Tensor]

_SMALLEST_SINGULAR_VALUE = 1e-6  # relative to the largest; below it a float32 Jacobian holds only rounding
_KEEPS_LESS = 3  # forward mode stores no activations, so it takes this many times a gradient's batch
_ROWS, _COLUMNS = 128, 2048
_MOST_BYTES, _MOST_LATENTS = 1 << 30, 1024  # a Jacobian that is past both is not formed
_PASSES_A_ROUND, _FEWEST_ROUNDS, _WINDOW = 5, 12, 3
_TOLERANCE, _UNGUIDED_TOLERANCE = 2e-4, 2e-3  # the gain of the last rounds, as a share of the squared score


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
        self.whitening, self.rank = vectors[:, kept] / values[kept].sqrt(), int(kept.sum())
        self.guide = (vectors / (values / values[-1]).clamp_min(1e-10).sqrt()).float().nan_to_num().to(latent.device)

    def _blocks(self) -> Iterator[Tensor]:
        return (block.double() for block in self.jacobian.split(_COLUMNS, dim=1))

    @cached_property
    def basis(self) -> Tensor:
        """Orthonormal rows, which repay their cost where one space serves many gradients."""
        return torch.cat([(self.whitening.T @ block).float() for block in self._blocks()], dim=1).to(self.guide.device)

    def project(self, gradients: Tensor) -> Tensor:
        parts = zip(gradients.to(self.jacobian.device).double().split(_COLUMNS, dim=1), self._blocks(), strict=True)
        weights = torch.stack([part @ block.T for part, block in parts]).sum(0) @ self.whitening @ self.whitening.T
        return torch.cat([weights @ block for block in self._blocks()], dim=1).to(gradients)


class Tangents:
    """Projects gradients on a generator's tangent spaces, at any number of latents.

    The first Jacobian is formed. A generator stretches its latents much alike everywhere, so that one guides conjugate
    gradients at the rest, in a few passes each. Where it does not, each is formed. A Jacobian too large to hold is
    never formed, and the conjugate gradients go unguided. They approach the score from below.
    """

    def __init__(self, decode: Decode, batch: int, *, is_linear: bool = False, unguided: bool = False) -> None:
        self.decode, self.batch, self.is_linear, self.unguided = decode, batch, is_linear, unguided
        self.rank = 0  # at the first latent
        self._first: TangentSpace | None = None
        self._guide: Tensor | None = None

    @classmethod
    def of(cls, prior: FramedPrior) -> "Tangents":
        return cls(prior.decode, prior.batch, is_linear=prior.source.is_linear)

    def score(self, latents: Tensor, gradients: Tensor) -> Tensor:
        """One value in [0, 1] a gradient, or NaN where it is zero."""
        flat = gradients.detach().flatten(1)
        flat = flat / flat.abs().amax(1, keepdim=True)  # a confident model's gradient can be too small to square
        return self.project(latents, flat.nan_to_num()).norm(dim=1) / flat.norm(dim=1)

    @torch.no_grad()
    def project(self, latents: Tensor, gradients: Tensor) -> Tensor:
        """Row i is projected at `latents[i]`. Rows with the same latent should stand together, to share a Jacobian."""
        with true_float32():
            return self._project(latents.detach(), gradients.detach().flatten(1).float()).view(gradients.shape)

    def _project(self, latents: Tensor, gradients: Tensor) -> Tensor:
        count, found = latents[0].numel(), torch.empty_like(gradients)
        is_large = count > _MOST_LATENTS and 4 * count * gradients.shape[1] > _MOST_BYTES
        if self.unguided or (is_large and not self.is_linear):
            self.rank = count
            parts = in_batches(
                lambda part: self._solved(latents[part], gradients[part], count)[0], len(found), self.batch
            )
            return torch.cat(list(parts))
        if self.is_linear:
            self._first = self._first or TangentSpace(self.decode, latents[0], self.batch)
            self.rank = self._first.rank
            return gradients @ self._first.basis.T @ self._first.basis
        start, rounds = 0, count // _PASSES_A_ROUND
        while start < len(found):
            if self._guide is not None:
                rows = slice(start, start + self.batch)
                found[rows], converged = self._solved(latents[rows], gradients[rows], rounds)
                if converged:
                    start = rows.stop
                    continue
                self._guide = None
            alike = (latents[start:] == latents[start]).flatten(1).all(1)
            rows = slice(start, start + max(1, int(alike.int().cumprod(0).sum())))
            space = TangentSpace(self.decode, latents[start], self.batch)
            found[rows], start = space.project(gradients[rows]), rows.stop
            if not self.rank and rounds >= _FEWEST_ROUNDS:
                self._guide = space.guide
            self.rank = self.rank or space.rank
        return found

    def _solved(self, latents: Tensor, gradients: Tensor, rounds: int) -> tuple[Tensor, bool]:
        """Least squares by conjugate gradients, with each slope made orthogonal to the earlier ones."""
        guide, tolerance = self._guide, _UNGUIDED_TOLERANCE if self._guide is None else _TOLERANCE
        leaves = latents.clone().requires_grad_()
        with torch.enable_grad():
            images = self.decode(leaves).flatten(1)
        residual, slopes, gains = F.normalize(gradients, eps=1e-30), list[Tensor](), list[Tensor]()
        found, direction, energy = torch.zeros_like(gradients), torch.zeros_like(latents).flatten(1), None
        converged = False
        for _ in rehearsed(range(rounds)):
            slope = torch.autograd.grad(images, leaves, residual, retain_graph=True)[0].flatten(1)
            slope = slope if guide is None else slope @ guide
            if slopes:
                earlier = torch.stack(slopes, dim=1)
                slope = slope - (earlier.mT @ (earlier @ slope[..., None]))[..., 0]
            before, energy = energy, slope.square().sum(1, keepdim=True).clamp_min(1e-30)
            direction = slope if before is None else slope + energy / before * direction
            slopes.append(slope / energy.sqrt())
            change = _pushed(self.decode, latents, direction if guide is None else direction @ guide.T)
            change = F.normalize(change, eps=1e-30)
            length = (change * residual).sum(1, keepdim=True)
            found, residual = found + length * change, residual - length * change
            gains.append(length[:, 0].square())
            if converged := bool((torch.stack(gains[-_WINDOW:]).sum(0) <= tolerance * found.square().sum(1)).all()):
                break
        return found * gradients.norm(dim=1, keepdim=True), converged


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
