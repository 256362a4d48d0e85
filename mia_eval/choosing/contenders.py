"""Finished runs, grouped by how their model was made, and checked for having met the same test."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from mia_eval.choosing.comparison import Role
from mia_eval.profile.overrides import differences
from mia_eval.report.findings import Report
from mia_eval.support.console import printable
from mia_eval.support.errors import InputError, some
from mia_eval.support.files import digest


@dataclass(frozen=True)
class Contender:
    """Its runs differ in the seed of their training alone."""

    label: str
    role: Role
    runs: Sequence[Report]


def grouped(runs: Sequence[Report]) -> list[Contender]:
    """The first run with no defense is the undefended model, and comes first."""
    groups, audits = dict[str, list[Report]](), dict[str, Report]()
    for run in runs:
        if (twin := audits.setdefault(run.provenance.audit_id, run)) is not run:
            raise InputError(f"{twin.folder} and {run.folder} are the same audit.", "Leave one out.")
        groups.setdefault(digest(_making(run), _defenses(run)), []).append(run)
    if not (plain := next((group for group in groups.values() if not _defenses(group[0])), None)):
        raise InputError("Every run is of a defended model.", "Add a run of the same model with no defense.")
    contenders = [Contender("no defense", "undefended", plain)]
    others = [group for group in groups.values() if group is not plain]
    named = [defense for group in others for defense in _defenses(group[0])]
    for group in others:
        run, defenses = group[0], _defenses(group[0])
        words = [_told_apart(defense, named) for defense in defenses]
        if run.model.training and plain[0].model.training:
            changes = differences(_making(plain[0]), _making(run))
            words += ["from other weights" if change.startswith("init") else change for change in changes]
        label = ", ".join(words) or run.folder.resolve().name
        contenders.append(
            Contender(printable(label), "baseline" if run.model.training and not defenses else "defense", group)
        )
    totals, seen = Counter(one.label for one in contenders), Counter[str]()
    for at, one in enumerate(contenders):
        seen[one.label] += 1
        if totals[one.label] > 1:
            contenders[at] = Contender(f"{one.label} {seen[one.label]}", one.role, one.runs)
    return contenders


def _making(run: Report) -> dict[str, Any]:
    if not run.model.training:
        return {"model": run.model.sha256}
    return run.model.training["recipe"] | {"seed": None, "arch": run.model.arch, "size": run.model.size}


def _defenses(run: Report) -> list[dict[str, Any]]:
    trained = run.model.training["defense"] if run.model.training else run.model.defense and {"name": run.model.defense}
    served = [(run.provenance.profile.get(section) or {}).get("defense") for section in ("inversion", "reconstruction")]
    return [defense for defense in (trained, *served) if defense]


def _told_apart(defense: dict[str, Any], among: Sequence[dict[str, Any]]) -> str:
    namesakes = [other for other in among if other["name"] == defense["name"]]
    options = {key: value for key, value in defense.items() if any(other.get(key) != value for other in namesakes)}
    return labelled(defense["name"], options)


def labelled(name: str, options: dict[str, Any]) -> str:
    shown = [f"{key} {value.get('name', '…') if isinstance(value, dict) else value}" for key, value in options.items()]
    return f"{name} ({', '.join(shown)})" if shown else name


def risks_of(runs: Sequence[Report]) -> list[str | None]:
    """None stands for inversion, and a name for reconstruction at a split that some run has deployed."""
    splits = [
        split.split for run in runs if run.reconstruction for split in run.reconstruction.splits if split.deployed
    ]
    inversion: list[str | None] = [None] if any(run.inversion for run in runs) else []
    if not (inversion or splits):
        raise InputError("These runs graded neither inversion nor a deployed split.", "Audit for one of them.")
    return [*inversion, *dict.fromkeys(splits)]


def check_comparable(runs: Sequence[Report], risk: str | None) -> None:
    first = runs[0]
    for run in runs:
        if run.model.accuracy_on != "holdout" or not any(images.role == "private" for images in run.provenance.data):
            raise InputError(
                f"{run.folder} did not measure both exposure and held-out accuracy.",
                "Audit that model again with --private and --holdout.",
            )
    expected = dict(_terms(first, risk))
    for run in runs[1:]:
        for term, value in _terms(run, risk):
            if value != expected[term]:
                changes = differences(expected[term], value) if isinstance(value, dict) else []
                raise InputError(
                    f"{run.folder} cannot be compared with {first.folder}: they differ in {term}"
                    + (f" ({some(changes, 3, '; ')})." if changes else "."),
                    "Audit every model with the same profile, seed and images.",
                )


def _terms(run: Report, risk: str | None) -> Iterator[tuple[str, Any]]:
    """All that must be the same."""
    record, profile = run.provenance, run.provenance.profile
    splits = [split.split for split in run.reconstruction.splits] if run.reconstruction else []
    if risk not in splits and (risk or not run.inversion):
        what = f"the split {risk}" if risk else "inversion"
        raise InputError(
            f"{run.folder} did not test {what}, which another run did.", "Audit all with the same profile."
        )
    section = profile["reconstruction" if risk else "inversion"]
    for role in ("private", "holdout", "public"):
        yield f"the {role} images", [images.sha256 for images in record.data if images.role == role]
    yield "the audit's seed", record.seed
    yield "the version of mia-eval", record.versions["mia-eval"]
    yield "the attacks", {"attacks": section["attacks"]}
    yield "the settings", {key: profile[key] for key in ("prior", "judge", "framing", "thresholds")}
    yield "what the classes are", profile["data"]["classes_are"]
    used = {f"{kind} {plugin['name']}" for kind in ("prior", "judge") for plugin in profile[kind]}
    yield "the prior's or the judge's weights", [one.sha256 for one in record.weights if one.role in used]
    if risk:
        yield "the number of inputs", section["images"]
    elif run.inversion:
        yield "the classes tested", sorted(person.name for person in run.inversion.classes)
