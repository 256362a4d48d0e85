"""Loading the priors that an audit uses, and fitting those that are to be made from its public images."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch

from mia_eval.contracts.priors import Prior, PriorPlugin
from mia_eval.contracts.registry import source_sha256
from mia_eval.data.sets import ImageSet
from mia_eval.engine.log import Log
from mia_eval.engine.store import RunStore, timed
from mia_eval.support.errors import Unavailable
from mia_eval.support.files import digest, replacing
from mia_eval.support.resume import Resume
from mia_eval.support.tensors import Tensors


@dataclass(frozen=True)
class LoadedPrior:
    plugin: PriorPlugin
    prior: Prior

    @property
    def key(self) -> str:
        return digest(self.plugin.spec(), self.prior.weights.sha256, source_sha256(self.plugin))


def load_priors(
    preferences: Sequence[PriorPlugin],
    own: Sequence[PriorPlugin],
    public: ImageSet | None,
    side: int,
    store: RunStore,
    log: Log,
) -> tuple[LoadedPrior, list[LoadedPrior]]:
    """The first of the profile's that can be had, and those that attacks name for themselves."""

    def ready(plugin: PriorPlugin) -> Prior:
        if plugin.fits_to_public:
            plugin = _fitted(plugin, public, plugin.fitted_size(side), store)
        return plugin.ready(store.host)

    loaded = [LoadedPrior(*log.first_available(preferences, ready))]
    for plugin in own:
        if all(plugin != one.plugin for one in loaded):
            loaded.append(LoadedPrior(plugin, ready(plugin)))
    for one in loaded:
        log.used(f"prior {one.plugin.name}", one.prior.weights)
    return loaded[0], loaded[1:]


def _fitted(plugin: PriorPlugin, public: ImageSet | None, size: int, store: RunStore) -> PriorPlugin:
    if public is None:
        raise Unavailable("There are no public images to fit it to.", "Give images of the same kind with --public.")
    path = store.path / "priors" / f"{plugin.name}-{digest(plugin.spec())[:8]}-fitted-to-public"

    def fit(resume: Resume) -> Tensors:
        with replacing(path) as scratch:
            plugin.fit_seeded(public, size, scratch, replace(store.host, resume=resume))
        return {"file": torch.frombuffer(bytearray(path.read_bytes()), dtype=torch.uint8)}

    key = ("prior", plugin.spec(), public.sha256, size, source_sha256(plugin))
    made = store.resumable_unit(key, lambda resume: timed(partial(fit, resume), store.seed))
    with replacing(path) as scratch:
        scratch.write_bytes(made.tensors["file"].numpy().tobytes())
    return plugin.model_copy(update={"weights": str(path)})
