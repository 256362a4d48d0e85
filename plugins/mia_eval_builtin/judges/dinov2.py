import re

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from mia_eval.sdk import (
    InputError,
    Judge,
    JudgeContext,
    JudgePlugin,
    Tensors,
    Weights,
    existing_file,
    freeze_linears,
    read_weights,
)

_REPOSITORY = "facebook/dinov2-small"
_LICENCE = "Apache-2.0"
_WHAT = f"model.safetensors from {_REPOSITORY}"
_PATCH = 14
_TIMM_NAMES = (
    (r"^embeddings\.patch_embeddings\.projection", "patch_embed.proj"),
    (r"^embeddings\.position_embeddings", "pos_embed"),
    (r"^embeddings\.", ""),
    (r"^encoder\.layer", "blocks"),
    (r"attention\.output\.dense", "attn.proj"),
    (r"attention\.attention\.query", "attn.qkv"),
    (r"layer_scale(\d)\.lambda1", r"ls\1.gamma"),
    (r"^layernorm", "norm"),
)


class DINOv2(JudgePlugin):
    """DINOv2-small (Oquab et al. 2023), a judge for any kind of image. It tells faces apart far less well."""

    name = "dinov2"

    weights: str | None = Field(None, description=f"A local copy of {_WHAT}. By default it is downloaded.")
    size: int = Field(224, ge=28, le=518, multiple_of=_PATCH, description="The side at which it looks.")

    def load(self, context: JudgeContext) -> Judge:
        path = (
            existing_file(self.weights, _WHAT)
            if self.weights
            else context.host.download_from_hub(_REPOSITORY, licence=_LICENCE)
        )
        import timm  # slow to import

        stored = read_weights(path, _WHAT)
        with torch.random.fork_rng(devices=[]):
            network = timm.create_model("vit_small_patch14_dinov2", img_size=self.size).eval().requires_grad_(False)
        try:
            network.load_state_dict(_for_timm(stored, self.size))
        except RuntimeError, LookupError, AttributeError:
            raise InputError(f"{path} is not {_WHAT}.", "Give that file, or leave `weights` out.") from None
        freeze_linears(network.to(context.host.device))
        mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], device=context.host.device)[
            ..., None, None
        ]

        def embed(images: Tensor) -> Tensor:
            return F.normalize(network((images - mean) / std))

        return Judge(embed, self.size, Weights.of(path, _LICENCE, self.weights or _REPOSITORY))


def _for_timm(stored: Tensors, size: int) -> Tensors:
    weights = {}
    for name, tensor in stored.items():
        if re.search(r"mask_token|\.key\.|\.value\.", name):
            continue
        if ".query." in name:
            tensor = torch.cat([stored[name.replace("query", part)] for part in ("query", "key", "value")])
        for pattern, replacement in _TIMM_NAMES:
            name = re.sub(pattern, replacement, name)
        weights[name] = tensor
    summary, patches = weights["pos_embed"].tensor_split([1], dim=1)
    grid = patches.mT.unflatten(2, (round(patches.shape[1] ** 0.5), -1))
    weights["pos_embed"] = torch.cat([summary, F.interpolate(grid, size // _PATCH, mode="bicubic").flatten(2).mT], 1)
    return weights
