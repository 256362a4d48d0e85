"""`mia-eval prior fit`."""

from typing import Any

from mia_eval.contracts.priors import PriorPlugin
from mia_eval.contracts.registry import create
from mia_eval.data.sets import ImageSet
from mia_eval.profile.overrides import Overrides, apply_overrides, parse_overrides
from mia_eval.support.errors import InputError
from mia_eval.support.files import StrPath, new_file, replacing
from mia_eval.support.host import Host


def fit_prior(
    public: StrPath, out: StrPath, *, kind: str, size: int = 64, set: Overrides = (), device: str | None = None
) -> dict[str, Any]:
    """Fit a prior to public images and save it. Returns the figures of the fit."""
    if not 8 <= size <= 1024:
        raise InputError(f"A prior's size must be from 8 to 1024 pixels, not {size}.", "64 suits most models.")
    plugin = create(PriorPlugin, apply_overrides({"name": kind}, parse_overrides(set)), "prior fit")
    images, host = ImageSet.open(public, labelled=False), Host.choose(device)
    with replacing(new_file(out)) as scratch:
        return plugin.fit(images, size, scratch, host)
