"""The shape of `report.json`. A figure that could not be measured is None."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from mia_eval.measure.grades import Grade, fails
from mia_eval.profile.schema import Channels, Outputs
from mia_eval.support.errors import InputError
from mia_eval.support.files import StrPath
from mia_eval.support.options import explain

FORMAT = 1
REFRAMED, ADAPTIVE = " (reframed)", " (adaptive)"  # the ends of an attack's label, in this order


Interval = tuple[float, float]
Picture = Annotated[str, Field(pattern=r"^images(/[A-Za-z0-9_-]+)+\.png$")]


class Finding(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)


class Verdict(Finding):
    grade: Grade
    reasons: list[str]
    next_steps: list[str]


class ModelInfo(Finding):
    name: str
    sha256: str
    part: str | None
    arch: str
    alternatives: list[str] = []  # the other networks that the weights fit
    left_out: list[str] = []
    outputs: Outputs = "classes"
    classes: int
    size: int | tuple[int, int]
    mean: tuple[float, float, float]
    std: tuple[float, float, float]
    crop: float | None
    channels: Channels
    preprocessing: Literal["measured", "stated", "stored", "assumed"]
    class_order: str | None
    accuracy: float | None
    accuracy_on: Literal["holdout", "private"] | None
    accuracy_of: int | None = None  # how many images, or labels, that is of
    defense: str | None
    training: dict[str, Any] | None = None  # the `recipe` and the `defense` with its options, from `mia-eval train`
    splits: list[str]


class CurvePoint(Finding):
    queries: int
    rank1: float
    score: float
    interval: Interval


class InversionAttackResult(Finding):
    """`p_value` is for this attack alone. `curve` holds what a query attack had found earlier, and at its end."""

    name: str
    label: str
    access: Literal["weights", "scores", "labels"]
    prior: str
    seconds: float
    queries: int
    images: list[Picture | None]  # in the order of `classes`
    rank1: float | None = None
    rank5: float | None = None
    score: float | None = None
    interval: Interval | None = None
    p_value: float | None = None
    curve: list[CurvePoint] = []


class ClassResult(Finding):
    """`similarity` and `p_value` are the worst case over attacks. The p-value allows for testing everyone."""

    index: int
    name: str
    image: Picture | None
    real: Picture | None = None
    baseline: Picture | None = None
    rank: int | None = None
    similarity: float | None = None
    p_value: float | None = None
    stands_out: bool = False


class PaperMetric(Finding):
    name: str
    attack: str | None
    value: float | None
    detail: str


class Control(Finding):
    source: Literal["given", "trained"]
    sha256: str
    grade: Grade | None
    score: float
    p_value: float


class Graded(Finding):
    grade: Grade
    reasons: list[str]
    next_steps: list[str]
    score: float | None = None
    interval: Interval | None = None
    p_value: float | None = None
    best: str | None = None


class InversionResult(Graded):
    test: Literal["identification", "memorisation"] | None
    rank1: float | None = None
    rank5: float | None = None
    chance: float | None = None
    candidates: int | None = None
    judge: str | None = None
    precision: str
    framing: dict[str, float]
    baseline: str | None
    attacks: list[InversionAttackResult]
    classes: list[ClassResult]
    control: Control | None = None
    papers: list[PaperMetric] = []
    defense: str | None = None  # on the served outputs
    accuracy: float | None = None  # with that defense at work


class Pair(Finding):
    input: Picture | None
    image: Picture | None
    ssim: float
    rank: int


class Rebuilt(Finding):
    """How like the inputs a set of images is, and how well they are matched."""

    ssim: float
    ssim_interval: Interval | None
    psnr: float
    psnr_interval: Interval | None = None
    mse: float
    mse_interval: Interval | None = None
    lpips: float | None
    lpips_interval: Interval | None = None
    niqe: float | None = None
    niqe_interval: Interval | None = None
    rank1: float
    score: float
    interval: Interval


class ReconstructionAttackResult(Rebuilt):
    name: str
    label: str
    adaptive: bool = False
    seconds: float
    queries: int
    pairs: list[Pair]


class SplitResult(Graded):
    split: str
    deployed: bool
    shape: list[int]
    precision: str
    attacks: list[ReconstructionAttackResult]
    skips: list[list[int]] = []  # the shapes of what else crosses the cut
    bytes: int | None = None  # for one image, in float32
    compute: float | None = None  # the client's share of the operations
    defense: str | None = None
    accuracy: float | None = None  # the task's, with that defense at work
    distortion: float | None = None  # how far the defense moves the features, in their deviations


class ReconstructionResult(Finding):
    grade: Grade | None
    inputs: Literal["holdout", "private", "public", "samples"]
    matched_to: Literal["other photographs", "inputs"]
    candidates: int
    judge: str | None
    floor_ssim: float
    thumbnail_ssim: float
    splits: list[SplitResult]
    floor: Rebuilt | None = None  # the prior's typical image, which knows nothing of the input
    ceiling: Rebuilt | None = None  # the prior fitted to the true pixels
    shallowest_unbroken: str | None = None


class AlignmentPoint(Finding):
    done: float
    score: float | None
    smoothed: dict[str, float | None]
    confidence: float | None = None  # the model's, in the attacked class


class TrainingAlignment(Finding):
    """At training images. `score` is for the sum of the logits, and `class_score` for the label's less their mean."""

    score: float | None
    interval: Interval | None
    class_score: float | None
    class_interval: Interval | None
    chance: float
    prior: str
    k: int
    d: int
    images: int


class AlignmentResult(Finding):
    score: float | None
    interval: Interval | None
    chance: float
    smoothed: dict[str, float | None]
    smoothed_intervals: dict[str, Interval | None]
    prior: str
    k: int
    d: int
    samples: int
    attack: str | None
    course: list[AlignmentPoint]
    pictures: dict[str, Picture]
    values: dict[str, list[float]] = {}  # each class's mean score, raw and by smoother
    training: TrainingAlignment | None = None


class Check(Finding):
    """`detail` never names a class or a file. Those go in `particulars`, which a redacted report drops."""

    name: str
    status: Literal["passed", "failed", "skipped"]
    detail: str
    cure: str | None = None
    particulars: str | None = None


class Fallback(Finding):
    kind: str
    wanted: str
    used: str
    reason: str


class WeightsUsed(Finding):
    role: str
    source: str
    licence: str
    sha256: str


class PluginUsed(Finding):
    kind: str
    name: str
    package: str
    version: str


class DataUsed(Finding):
    role: str
    name: str
    images: int
    sha256: str
    unreadable: list[str] = []


class Provenance(Finding):
    audit_id: str
    created: str
    seconds: float
    device: str
    seed: int
    profile_name: str
    based_on: str | None
    departures: list[str]
    cpu_budget: list[str]
    profile: dict[str, Any]
    versions: dict[str, str]
    plugins: list[PluginUsed]
    weights: list[WeightsUsed]
    data: list[DataUsed]


class Report(Finding):
    """An audit's findings. `folder` is where its files are, and is not one of them."""

    format: Literal[1] = 1
    redacted: bool = False
    verdict: Verdict
    model: ModelInfo
    inversion: InversionResult | None
    templates: InversionResult | None = None  # an embedder's stolen-template risk, in place of `inversion`
    reconstruction: ReconstructionResult | None
    alignment: AlignmentResult | None
    checks: list[Check]
    fallbacks: list[Fallback]
    notes: list[str]
    provenance: Provenance
    folder: Path = Field(Path(), exclude=True)

    @property
    def inverted(self) -> InversionResult | None:
        """Whichever of `inversion` and `templates` there is."""
        return self.inversion or self.templates

    def fails(self, limit: Grade) -> bool:
        """What `--fail-on` decides: whether the verdict is at `limit` or above, or is inconclusive."""
        return fails(self.verdict.grade, limit)

    @classmethod
    def read(cls, folder: StrPath) -> Report:
        """Open a finished run's folder."""
        path = Path(folder).expanduser() / "report.json"
        cure = "Give the folder of a finished audit."
        try:
            stored = json.loads(path.read_bytes())
            if stored["format"] != FORMAT:
                raise InputError(
                    f"{path} is in format {stored['format']}, and this reads {FORMAT}.", "Upgrade mia-eval."
                )
            return cls.model_validate({**stored, "folder": path.parent})
        except ValidationError as error:
            raise explain(error, str(path)) from None
        except OSError as error:
            raise InputError(f"{path} cannot be read: {error.strerror}.", cure) from None
        except ValueError, LookupError, TypeError:
            raise InputError(f"{path} is not a whole mia-eval report.", cure) from None
