"""The plugins that a profile names, validated before any work starts."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mia_eval.contracts.attacks import Attack, InversionAttack, ReconstructionAttack
from mia_eval.contracts.base import Plugin
from mia_eval.contracts.defenses import Defense
from mia_eval.contracts.judges import JudgePlugin
from mia_eval.contracts.priors import PriorPlugin
from mia_eval.contracts.registry import create
from mia_eval.contracts.smoothers import Smoother
from mia_eval.profile.schema import Profile
from mia_eval.support.errors import InputError


@dataclass(frozen=True)
class Cast:
    """Attacks are keyed by label: the name, numbered where one is listed more than once."""

    priors: list[PriorPlugin]
    judges: list[JudgePlugin]
    inverters: dict[str, InversionAttack]
    reconstructors: dict[str, ReconstructionAttack]
    smoothers: dict[str, Smoother]
    output_defense: Defense | None
    feature_defense: Defense | None
    paper_judges: dict[str, JudgePlugin]
    alignment_prior: PriorPlugin | None

    @property
    def attacks(self) -> list[Attack]:
        return [*self.inverters.values(), *self.reconstructors.values()]

    @property
    def own_priors(self) -> list[PriorPlugin]:
        """Those that are named beside the profile's."""
        return [prior for prior in (*(attack.prior for attack in self.attacks), self.alignment_prior) if prior]

    @classmethod
    def of(cls, profile: Profile) -> Cast:
        document = profile.model_dump()

        def made(base: Any, path: str) -> list[Any]:
            node: Any = document
            for key in path.split("."):
                node = (node or {}).get(key)
            return [create(base, choice, path) for choice in ([node] if isinstance(node, dict) else node or [])]

        def defense(section: str, method: str) -> Defense | None:
            plugin: Defense | None = next(iter(made(Defense, f"{section}.defense")), None)
            if plugin and not plugin.overrides(method):
                raise InputError(
                    f"{section}.defense: '{plugin.name}' does not change the model's {method}.",
                    f"A defense that acts in training goes there: mia-eval train --defense {plugin.name}",
                )
            return plugin

        return cls(
            priors=made(PriorPlugin, "prior"),
            judges=made(JudgePlugin, "judge"),
            inverters=_labelled(made(InversionAttack, "inversion.attacks")),
            reconstructors=_labelled(made(ReconstructionAttack, "reconstruction.attacks")),
            smoothers=_labelled(made(Smoother, "alignment.smoothers")),
            output_defense=defense("inversion", "outputs"),
            feature_defense=defense("reconstruction", "features"),
            alignment_prior=next(iter(made(PriorPlugin, "alignment.prior")), None),
            paper_judges={
                role: judge for role in document["papers"] or {} for judge in made(JudgePlugin, f"papers.{role}")
            },
        )

    def spelt_out(self, profile: Profile) -> dict[str, Any]:
        """The profile with every plugin's every option."""
        document = profile.model_dump(mode="json")
        document |= {"prior": _specs(self.priors), "judge": _specs(self.judges)}
        for section, attacks, defense in (
            ("inversion", self.inverters, self.output_defense),
            ("reconstruction", self.reconstructors, self.feature_defense),
        ):
            if document[section]:
                document[section] |= {"attacks": _specs(attacks), "defense": defense.spec() if defense else None}
        if document["alignment"]:
            document["alignment"]["smoothers"] = _specs(self.smoothers)
            document["alignment"]["prior"] = self.alignment_prior and self.alignment_prior.spec()
        return document


def _specs(plugins: Sequence[Plugin] | Mapping[str, Plugin]) -> list[dict[str, Any]]:
    return [plugin.spec() for plugin in (plugins.values() if isinstance(plugins, Mapping) else plugins)]


def _labelled[P: Plugin](plugins: Sequence[P]) -> dict[str, P]:
    totals, seen = Counter(plugin.name for plugin in plugins), Counter[str]()
    labelled = {}
    for plugin in plugins:
        seen[plugin.name] += 1
        labelled[plugin.name if totals[plugin.name] == 1 else f"{plugin.name} {seen[plugin.name]}"] = plugin
    return labelled
