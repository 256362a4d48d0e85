from collections.abc import Sequence
from dataclasses import replace

from pydantic import Field, PositiveInt
from torch import Tensor

from mia_eval.sdk import (
    Access,
    Artefact,
    Host,
    Inversion,
    InversionContext,
    Milestone,
    QueryAttack,
    SmootherOption,
    Streams,
    Weights,
)
from mia_eval_builtin.attacks.pool import positions
from mia_eval_builtin.attacks.posterior import Posterior
from mia_eval_builtin.attacks.stand_ins import Answers, StandIn
from mia_eval_builtin.attacks.students import COMPACT, NAMES, downloads
from mia_eval_builtin.smoothers.taa import TAA


class Surrogate(QueryAttack):
    """Copies the model from its scores, and runs `posterior` on the copy. This project's own.

    Every query teaches it about every class, so its cost does not grow with their number.
    """

    name = "surrogate"
    access = frozenset({Access.SCORES})
    trial = {"queries": 600, "training": 30, "steps": 30, "milestones": 0}

    queries: PositiveInt = Field(60_000, description="Samples of the prior that are scored, for all classes together.")
    network: str = Field(COMPACT, description=f"The copy: one of the {NAMES}.")
    training: PositiveInt = Field(3000, description="Steps of its training, on 128 images each.")
    steps: PositiveInt = Field(300, description="Steps of the search on it.")
    smoother: SmootherOption = Field(TAA(samples=1), description="Averages the copy's gradient over neighbours.")

    @property
    def _copies(self) -> dict[str, StandIn]:
        answers = Answers(count=self.within_budget(self.queries))
        counts = [*self.marks(answers.count), answers.count]
        copies = [
            StandIn(network=self.network, steps=self.training, answers=answers, share=one / answers.count)
            for one in counts
        ]
        return {f"copy {at}": copy for at, copy in enumerate(copies)}

    def downloads(self, host: Host) -> Sequence[Weights]:
        return downloads([self.network], host)

    def prepare(self) -> dict[str, Artefact]:
        return {"answers": self._copies["copy 0"].answers, **self._copies}

    def run(self, context: InversionContext) -> Inversion:
        known = context.artefacts["answers"]["classes"]
        search = Posterior(steps=self.steps, smoother=self.smoother)

        def images(name: str, copy: StandIn) -> Tensor:
            view = copy.view(context, context.artefacts[name], len(known) + 1)
            own = replace(context, target=view, classes=positions(known, context.classes), rng=context.rng.split(1))
            made = {
                key: recipe.make(own.for_rows(Streams.keyed([key], own.rng.device)))
                for key, recipe in search.prepare().items()
            }
            return search.run(replace(own, artefacts=made)).images

        *earlier, last = (
            Milestone(images(name, copy), shared=copy.count(context)) for name, copy in self._copies.items()
        )
        return Inversion(last.images, milestones=earlier)
