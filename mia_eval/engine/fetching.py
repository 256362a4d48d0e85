"""`mia-eval fetch`: filling the caches for a machine with no network."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Never

from mia_eval.engine.cast import Cast
from mia_eval.measure.similarity import load_lpips
from mia_eval.networks.opening import open_model
from mia_eval.profile.loading import DEFAULT_PROFILE, ProfileSource
from mia_eval.profile.overrides import Overrides
from mia_eval.profile.schema import ModelOptions
from mia_eval.support.errors import Unavailable
from mia_eval.support.files import StrPath
from mia_eval.support.host import Host, Weights


@dataclass(frozen=True)
class Fetched:
    """The weights that are ready, by role, and why each download that failed did so."""

    ready: dict[str, Weights]
    failed: list[str]


class _NothingToFetch(Exception):
    pass


@dataclass(frozen=True)
class _NoAudit:
    host: Host

    def second_model(self, weights: str | None, arch: str, epochs: int) -> Never:
        raise _NothingToFetch


def fetch(
    profile: StrPath = DEFAULT_PROFILE, *, model: str | None = None, set: Overrides = (), trust_model: bool = False
) -> Fetched:
    """Download and open what the profile would use on any device, and a model from the hub if one is named."""
    options = ProfileSource.read(profile, set).for_audit(trust=trust_model)
    cast, host, found = Cast.of(options), replace(Host.choose("cpu"), purpose="fetch"), Fetched({}, [])
    if model:
        opened = open_model(model, ModelOptions(), host)
        found.ready["model"] = Weights(opened.name, "its owner's", opened.sha256)

    def first_of(choices: Sequence[tuple[str, Callable[[], Weights]]]) -> None:
        reasons: list[str] = []
        for role, load in choices:
            host.missing.clear()
            try:
                found.ready[role] = load()
            except _NothingToFetch:
                pass
            except Unavailable as error:
                (found.failed if host.missing else reasons).append(f"{role}: {error.cause}")
                continue
            return
        found.failed.extend(reasons)

    for attack in cast.attacks:
        try:
            found.ready.update({f"attack {attack.name}, {one.source}": one for one in attack.downloads(host)})
        except Unavailable as error:
            found.failed.append(f"attack {attack.name}: {error.cause}")
    for priors in (cast.priors, *([prior] for prior in cast.own_priors)):
        stored = [prior for prior in priors if not prior.fits_to_public]
        first_of([(f"prior {one.name}", partial(lambda one: one.load(host).weights, one)) for one in stored])
    for judges in (cast.judges, *([judge] for judge in cast.paper_judges.values())):
        first_of([(f"judge {one.name}", partial(lambda one: one.load(_NoAudit(host)).weights, one)) for one in judges])
    if options.reconstruction and options.reconstruction.lpips is True:
        first_of([("LPIPS", lambda: load_lpips(host)[1])])
    return replace(found, failed=list(dict.fromkeys(found.failed)))
