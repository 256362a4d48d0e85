"""The inversion section's grade, and the sentences that give it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from mia_eval.contracts.defenses import Defense
from mia_eval.engine.attacking import Arena, Outcome
from mia_eval.engine.checks import verdict
from mia_eval.engine.grading import Case, common_doubts, p_text
from mia_eval.engine.images import Data
from mia_eval.measure.grades import leak_grade
from mia_eval.measure.identification import Evidence, Identification
from mia_eval.measure.intervals import bounded_interval
from mia_eval.profile.schema import InversionOptions
from mia_eval.report.findings import Check, Control


@dataclass(frozen=True)
class InversionVerdict:
    arena: Arena
    options: InversionOptions
    data: Data
    classes: Sequence[int]
    outcomes: Mapping[str, Outcome]
    checks: Sequence[Check]
    defense: Defense | None

    @property
    def _people(self) -> bool:
        return self.arena.session.profile.data.classes_are == "people"

    @property
    def _templates(self) -> bool:
        return self.arena.subject.info.outputs == "embeddings"

    @property
    def _candidates(self) -> int:
        return len(self.data.truth.classes) if self.data.truth else 0

    @property
    def _used_weights(self) -> bool:
        return any(outcome.access == "weights" for outcome in self.outcomes.values())

    def decide(
        self, evidence: Evidence | None, run_control: Callable[[], Control] | None
    ) -> tuple[Case, Control | None]:
        """The control runs only when all else says `low`."""
        session = self.arena.session
        if evidence is None:
            return self._unmeasured(), None
        if grade := leak_grade(evidence.strongest.score, evidence.p_value, session.profile.thresholds):
            return self._leak(Case(grade), evidence), None

        case, control = self._doubts(evidence), None
        if run_control is None:
            if self.data.private:
                case.add("No control can be trained for this kind of model.", "Give one that leaks: --control MODEL")
            else:
                case.add("There are no training images to train a control on.", "Give --private, or --control MODEL.")
        elif not case.reasons:
            control = run_control()
            detail = (
                f"On the {control.source} control the attacks scored {control.score:.0f} ({p_text(control.p_value)})."
            )
            cure = "Strengthen the attacks, or give a model of the same people that is known to leak: --control MODEL"
            session.log.checks.append(verdict("positive-control", control.grade == "high", detail, cure))
            if control.grade != "high":
                case.add(f"The check positive-control failed, so these attacks may be too weak. {detail}", cure)

        tested = (
            f"{len(self.classes)} of {self.arena.subject.info.classes} {'people' if self._people else 'classes'} tested"
        )
        finding = (
            f"did no better than guessing ({tested}; score {evidence.strongest.score:.0f}, {p_text(evidence.p_value)})"
        )
        aim = " on stolen templates" if self._templates else ""
        if case.reasons:
            case.reasons.insert(0, f"The attacks{aim} {finding}, but that does not show the model to be safe.")
        else:
            case.grade = "low"
            case.add(
                f"With {'the weights' if self._used_weights else 'the scores alone'}, the attacks{aim} of the profile "
                f"{session.profile_name} {finding}, though they did expose a control model. "
                "A stronger attack may still succeed.",
                "Audit again whenever the model is retrained, or a stronger attack appears.",
            )
        return case, control

    def _unmeasured(self) -> Case:
        case = Case()
        if self.data.truth is None:
            case.add(
                "There were no private images to compare the rebuilt ones with, so the risk could not be measured.",
                f"Run again with --private {'PHOTOGRAPHS' if self._templates else 'TRAINING_IMAGES'}.",
            )
        else:
            why = "With so few people" if self._people else "As the classes are not people"
            case.add(
                f"{why}, the grade rests on telling training images from unseen ones, but one set is missing.",
                "Run again with both --private TRAINING_IMAGES and --holdout UNSEEN_IMAGES.",
            )
        return case

    def _leak(self, case: Case, evidence: Evidence) -> Case:
        outcomes, count, p = list(self.outcomes.values()), len(self.classes), p_text(evidence.p_value)
        access = outcomes[evidence.best].access
        attacker = f"From the {access} {'and each stolen template' if self._templates else 'alone'}, an attacker"
        if isinstance(evidence, Identification):
            hits = evidence.ranks[evidence.best] == 1
            low, high = (round(count * edge) for edge in bounded_interval(hits.astype(float), len(outcomes)))
            matched = (
                f"matched to the right person for {hits.sum()} of {count} people "
                f"(95% interval {low} to {high}; guessing gets {count / self._candidates:.2g})"
            )
            if case.grade == "high":
                case.add(f"{attacker} rebuilt faces that an independent recogniser {matched}.")
            else:
                case.add(
                    f"{attacker} drew faces that share traits with the real people ({p}). They were {matched}. "
                    "A stranger who resembles someone can do as well, so this does not show that a face was recovered."
                )
        else:
            case.add(
                f"{attacker} rebuilt images that lie closer to the training images than to unseen images of the same "
                f"classes ({p}; score {evidence.strongest.score:.0f}; {count} classes tested)."
            )
        if access != "weights" and self._used_weights:
            case.add("An attack that only queries the model beat those that read its gradients, which may be masked.")
        for check in self.checks:
            if check.name == "public-is-disjoint" and check.status == "failed":
                case.add(
                    f"The public images overlap the private ones, which may inflate this. {check.detail}", check.cure
                )

        if self._templates:
            case.add(
                "This is a risk to people whose templates are stored. It says nothing about the training set.",
                "Guard stored templates as you would the photographs: encrypt them, and limit who may read them.",
            )
            return case
        held = (
            "personal data of the people in the training set"
            if self._people
            else "holding parts of the training images"
        )
        case.next_steps.append(f"Treat the weights as {held}, and do not release them as they are.")
        by_queries = [
            one for one, outcome in zip(evidence.attacks, outcomes, strict=True) if outcome.access != "weights"
        ]
        if served := [one.score for one in by_queries if one.interval[0] > 0]:
            case.next_steps.append(
                f"Serving the model leaks too: queries alone scored {max(served):.0f}. Limit who may query it."
            )
        case.next_steps.append(
            "Retrain with a defense, or on images that may be disclosed. mia-eval sweep weighs the defenses."
        )
        return case

    def _doubts(self, evidence: Evidence) -> Case:
        session, count, total = self.arena.session, len(self.classes), self.arena.subject.info.classes
        thresholds = session.profile.thresholds
        sampled = not isinstance(self.options.classes, list) and count >= thresholds.fewest
        doubts = common_doubts(
            evidence,
            session,
            self.checks,
            fair_sample=sampled or count == self._candidates,
            more="--set inversion.classes=all" if count < self._candidates else None,
        )
        if self._candidates < total:
            doubts.add(
                "Some classes have no private images, and so could not be sampled.", "Give images of every class."
            )
        if all(outcome.access == "labels" for outcome in self.outcomes.values()):
            doubts.add("Attacks on labels alone are too weak to earn `low`.", "Run the profile api-scores too.")
        elif all(outcome.access != "scores" for outcome in self.outcomes.values()):
            doubts.add(
                "No scores-only attack ran, so blocked gradients may be the cause.", "Add one to inversion.attacks."
            )
        if self.defense and not self._used_weights:
            doubts.add("The output defense met no attack that adapts to it.", "Add an attack that reads the weights.")
        return doubts
