"""`mia-eval prior fit`."""

from dataclasses import replace
from typing import Any

from mia_eval.contracts.priors import PriorPlugin
from mia_eval.contracts.registry import create, source_sha256
from mia_eval.data.sets import ImageSet
from mia_eval.profile.overrides import Overrides, apply_overrides, parse_overrides
from mia_eval.support.errors import InputError
from mia_eval.support.files import StrPath, new_file, replacing
from mia_eval.support.host import Host
from mia_eval.support.resume import resumable


def fit_prior(
    public: StrPath, out: StrPath, *, kind: str, size: int = 64, set: Overrides = (), device: str | None = None
) -> dict[str, Any]:
    """Fit a prior to public images and save it. Returns the figures of the fit."""
    if not 8 <= size <= 1024:
        raise InputError(f"A prior's size must be from 8 to 1024 pixels, not {size}.", "64 suits most models.")
    plugin = create(PriorPlugin, apply_overrides({"name": kind}, parse_overrides(set)), "prior fit")
    images, host = ImageSet.open(public, labelled=False), Host.choose(device)
    with resumable(path := new_file(out)) as resume, replacing(path) as scratch:
        state = resume.part(plugin.spec(), images.sha256, size, host.device.type, source_sha256(plugin))
        return plugin.fit_seeded(images, size, scratch, replace(host, resume=state))
