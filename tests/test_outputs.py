"""Models whose outputs are not one logit a person, and whose images are not tight, square faces."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.nn import functional as F

import mia_eval
from mia_eval.data.faces import SIDE, FaceAligner
from mia_eval.data.sets import ImageSet, load_photos
from mia_eval.engine.images import Data
from mia_eval.engine.judging import Eye, Gallery
from mia_eval.engine.store import RunStore
from mia_eval.engine.subject import open_subject
from mia_eval.engine.templates import enrol
from mia_eval.profile.loading import ProfileSource
from mia_eval.sdk import Host
from mia_eval_builtin.judges.dlib import Dlib
from mia_eval_builtin.priors.spectrum import Spectrum
from tests.helpers import CPU, INVERSION_ONLY, STATED, TINY, audit, network_of, random_images, save_images, statuses

COLOURS = {"model.size": 16, "model.mean": 0.5, "model.std": 0.5, "model.channels": "rgb"}


def colour_reader(rows, *after):
    """Each output says whether one of the colours is strong."""
    layer = nn.Linear(3, len(rows), bias=False)
    layer.weight.data = 20 * torch.eye(3)[rows]
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), layer, *after)


def coloured(folder, seed):
    """Noise with each colour strong or weak, and a list that says which."""
    strong = torch.rand(40, 3, generator=torch.Generator().manual_seed(seed)) > 0.5
    save_images(folder, 0.5 * random_images(40, 16, seed) + 0.5 * strong[..., None, None])
    rows = [f"{number:04}.png,{','.join(map(str, row))}" for number, row in enumerate(strong.int().tolist())]
    (folder / "list.csv").write_text("\n".join(["file,red,green,blue", *rows]))
    return folder / "list.csv"


@pytest.mark.parametrize("ending", [(), (nn.Sigmoid(),), (nn.Sigmoid(), nn.Flatten(0))])
@pytest.mark.parametrize("sign", [1, -1])
def test_one_logit_is_two_classes(tmp_path, ending, sign):
    network = colour_reader([1], *ending)
    network[2].weight.data *= sign
    info = mia_eval.inspect(network, private=coloured(tmp_path, 0), set=COLOURS | {"data.label": "green"})
    assert (info.outputs, info.classes, info.accuracy) == ("binary", 2, 1)


@pytest.mark.parametrize(("rows", "label"), [([1], "green"), ([0, 1, 2], None)])
def test_sigmoid_outputs_are_attacked_label_by_label(tmp_path, rows, label):
    sets = {"private": coloured(tmp_path / "train", 0), "holdout": coloured(tmp_path / "test", 1)}
    overrides = TINY | COLOURS | {"data.label": label, "inversion.attacks.posterior.steps": 30, "prior": "spectrum"}
    report = audit(colour_reader(rows, nn.Sigmoid()), tmp_path / "run", overrides, **sets)
    assert (report.model.accuracy, report.inversion.test, report.verdict.grade) == (1, "memorisation", "inconclusive")
    means = [np.mean(Image.open(report.folder / path), (0, 1)) for path in report.inversion.attacks[0].images]
    assert means[0][1] < 128 < means[1][1] if label else [mean.argmax() for mean in means] == rows


def test_an_embedder_is_audited_for_stolen_templates_and_not_for_its_training_set(lfw, lfw_model, orl_model, tmp_path):
    headless = {name: one for name, one in network_of(orl_model).state_dict().items() if "fc" not in name}
    torch.save(headless, tmp_path / "embedder.pt")
    assert mia_eval.inspect(tmp_path / "embedder.pt", set={"model.arch": "resnet18"}).outputs == "embeddings"
    network = network_of(lfw_model)
    network.fc = nn.Identity()
    overrides = INVERSION_ONLY | STATED | {"framing": "fixed", "inversion.classes": 50, "model.outputs": "embeddings"}
    report = audit(network, tmp_path / "run", overrides, private=lfw.test)
    stored = json.loads((tmp_path / "run" / "report.json").read_text())
    assert (stored["inversion"], stored["model"]["outputs"]) == (None, "embeddings")
    assert report.templates.p_value < 0.01 and report.verdict.grade == report.templates.grade
    assert (
        "stolen template" in report.verdict.reasons[0] and "nothing about the training set" in report.verdict.reasons[1]
    )
    for page in ("report.html", "report.md"):
        text = (tmp_path / "run" / page).read_text()
        assert "Stolen templates" in text and "rebuilding the training classes" not in text
    assert mia_eval.render(tmp_path / "run", redact=True).templates.classes[0].real is None


def test_no_template_comes_from_the_judges_gallery(orl):
    images = ImageSet.open(orl.test, labelled=True)
    for given in (Data(images), Data(None, images), Data(images, images)):
        enrolled, rest = enrol(given, 0)
        assert len(enrolled) == len(rest.truth.classes) == 40 and not (rest.private and rest.holdout)
        assert not {photo.sha256 for photo in enrolled.values()} & {photo.sha256 for photo in rest.truth.photos}


def test_the_images_profile_on_an_oblong_grey_model(tmp_path):
    def pictures(count, seed):
        return F.interpolate(random_images(count, 4, seed)[:, :1], (36, 20), mode="bicubic").expand(-1, 3, -1, -1)

    centres = pictures(3, 0)
    for seed, part in enumerate(("train", "test"), 1):
        for label, centre in enumerate(centres):
            save_images(tmp_path / part / str(label), 0.7 * centre + 0.3 * pictures(6, 10 * seed + label))
    layer = nn.Linear(36 * 20, 3, bias=False)
    layer.weight.data = 5 * F.normalize((centres[:, 0] - centres[:, 0].mean(0)).flatten(1))
    network = nn.Sequential(nn.Conv2d(1, 1, 1), nn.Flatten(), layer)
    nn.init.ones_(network[0].weight), nn.init.zeros_(network[0].bias)
    overrides = {"framing": "fixed", "alignment.samples": 2, "reconstruction.lpips": False, "reconstruction.images": 6}
    report = mia_eval.audit(
        network,
        profile="images",
        private=tmp_path / "train",
        holdout=tmp_path / "test",
        public=save_images(tmp_path / "public", pictures(60, 99)),
        out=tmp_path / "run",
        set=overrides | {"inversion.attacks.posterior.steps": 60},
    )
    assert (report.model.size, report.model.channels, report.fallbacks) == ((36, 20), "grey", [])
    assert report.inversion.test == "memorisation" and report.verdict.grade == "inconclusive"
    assert statuses(report)["public-is-disjoint"] == "passed" and report.reconstruction.splits[0].attacks[0].ssim > 0.8
    assert Image.open(report.folder / report.inversion.classes[0].image).size == (20, 36)
    assert ProfileSource.read(report.folder / "profile.yaml").resolve().model.size == (36, 20)


def test_without_public_images_the_images_profile_falls_back_and_says_so(tmp_path):
    overrides = TINY | {"model.size": 16}
    report = audit(colour_reader([0, 1, 2]), tmp_path / "run", overrides, profile="images")
    assert [(one.wanted, one.used, "--public" in one.reason) for one in report.fallbacks] == [
        ("linear", "spectrum", True)
    ]
    prior = Spectrum().load(Host(CPU))
    assert prior.decode(torch.randn(200, prior.noise_size)).mean(1).std() == pytest.approx(0.22, abs=0.02)


def test_loose_faces_are_aligned_for_the_judge(lfw, tmp_path):
    """Each face is tilted and pasted somewhere on a larger, oblong picture."""
    rng, people = np.random.default_rng(0), ImageSet.open(lfw.test, labelled=True).classes
    chosen = [photos[:4] for photos in people.values() if len(photos) >= 4][:8]
    for photo in (photo for photos in chosen for photo in photos):
        face = Image.fromarray(photo.load(112).permute(1, 2, 0).numpy()).rotate(rng.uniform(-12, 12))
        canvas = Image.new("RGB", (240, 300), tuple(rng.integers(0, 255, 3)))
        canvas.paste(face, (rng.integers(20, 100), rng.integers(30, 150)))
        (tmp_path / "loose" / photo.label).mkdir(parents=True, exist_ok=True)
        canvas.save(tmp_path / "loose" / photo.label / photo.name.rpartition("/")[2])
    loose, host = ImageSet.open(tmp_path / "loose", labelled=True), Host(CPU)
    profile = ProfileSource.read("faces-quick", STATED).resolve()
    subject = open_subject(nn.Sequential(colour_reader([0]), nn.Linear(1, 8)), profile, Data(loose), host)
    eye = Eye(
        Dlib(),
        Dlib().load(RunStore(tmp_path, host, 0, (1, 1), tmp_path)),
        subject,
        RunStore(tmp_path, host, 0, (1, 1), tmp_path),
    )
    gallery = Gallery.clearest(eye, loose, eye.framing)
    assert gallery.eye.aligner and gallery.confusion < 0.2 and Gallery.of(eye, loose).confusion > 0.5
    tight = load_photos([photos[0] for photos in chosen], SIDE)
    assert FaceAligner.if_loose(tight, [1.0] * 8) is None
    # A result in the prior's own tight framing is found and matched too.
    assert (gallery.distances(gallery.eye.embed(tight)).argmin(1) == np.arange(8)).mean() > 0.7
