"""Audit what can be rebuilt from an image model before you release it.

Plugin authors import the rest from `mia_eval.sdk`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from pluggy import HookimplMarker

if TYPE_CHECKING:
    from mia_eval.choosing.comparing import compare as compare
    from mia_eval.choosing.sweeping import sweep as sweep
    from mia_eval.contracts.priors import load_prior as load_prior
    from mia_eval.engine.audit import audit as audit
    from mia_eval.engine.estimate import estimate as estimate
    from mia_eval.engine.fetching import fetch as fetch
    from mia_eval.engine.fitting import fit_prior as fit_prior
    from mia_eval.engine.subject import inspect as inspect
    from mia_eval.measure.alignment import alignment_score as alignment_score
    from mia_eval.plugin_kit.conformance import check_plugins as check_plugins
    from mia_eval.report.copies import render as render
    from mia_eval.report.findings import Report as Report
    from mia_eval.support.errors import InputError as InputError
    from mia_eval.training.job import train as train
    from mia_eval.training.own_loop import defended_outputs as defended_outputs
    from mia_eval.training.own_loop import defended_step as defended_step

hookimpl = HookimplMarker("mia_eval")

# Imported on first use, so that `mia-eval --help` does not wait for torch.
_HOMES = {
    "InputError": "support.errors",
    "Report": "report.findings",
    "alignment_score": "measure.alignment",
    "audit": "engine.audit",
    "check_plugins": "plugin_kit.conformance",
    "compare": "choosing.comparing",
    "defended_outputs": "training.own_loop",
    "defended_step": "training.own_loop",
    "estimate": "engine.estimate",
    "fetch": "engine.fetching",
    "fit_prior": "engine.fitting",
    "inspect": "engine.subject",
    "load_prior": "contracts.priors",
    "render": "report.copies",
    "sweep": "choosing.sweeping",
    "train": "training.job",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'mia_eval' has no attribute {name!r}")
    return getattr(import_module(f"mia_eval.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted([*_HOMES, "hookimpl"])
