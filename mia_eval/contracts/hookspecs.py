"""The hooks that a package under the entry-point group `mia_eval` may implement."""

from collections.abc import Iterable

from pluggy import HookspecMarker

from mia_eval.contracts.base import Plugin

hookspec = HookspecMarker("mia_eval")


@hookspec
def mia_eval_plugins() -> Iterable[type[Plugin]]:
    """Return the package's attacks, priors, smoothers, defenses and judges, as classes."""
    raise NotImplementedError
