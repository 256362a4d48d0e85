import contextlib
import io
import math
import os
import pickle
import shutil
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import mia_eval
from mia_eval import InputError
from mia_eval.sdk import FramedPrior, Host, InversionContext, Stage, Streams, Unavailable, draws_in_bfloat16
from mia_eval_builtin.priors.stylegan2_files import read_generator
from tests.helpers import CPU, REFERENCE
from tests.test_model_files import Trap

PKL = REFERENCE / "stylegan2-32.pkl"
EXPECTED = {name: torch.tensor(value).float() for name, value in np.load(REFERENCE / "stylegan2-32.npz").items()}


def load(path=PKL, **options):
    return mia_eval.load_prior("stylegan2", weights=path, **options)


def matches(ours, name):
    torch.testing.assert_close(ours, EXPECTED[name], rtol=1e-4, atol=1e-4)


def test_latents_and_images_match_the_reference():
    prior = load()
    latents = prior.latents(EXPECTED["z"])
    matches(prior.extend(latents), "w")
    slots = [prior.extend(prior.latents(EXPECTED["z"], 0.5))[:, :4], prior.extend(latents)[:, 4:]]
    matches(torch.cat(slots, dim=1), "w_truncated")
    matches(2 * prior.decode(latents) - 1, "image")
    matches(2 * prior.decode(EXPECTED["w_plus"]) - 1, "image_plus")


def test_gradients_match_the_reference():
    latents = EXPECTED["w_plus"].clone().requires_grad_()
    ((2 * load().decode(latents) - 1) * EXPECTED["cotangent"]).sum().backward()
    matches(latents.grad, "grad_w_plus")


@pytest.mark.parametrize("latents", [EXPECTED["w"][:, 0], EXPECTED["w"][:, 0].clone().requires_grad_()])
def test_alignment_matches_the_reference(latents):
    ours = mia_eval.alignment_score(load().decode, latents, EXPECTED["cotangent"])
    torch.testing.assert_close(ours, EXPECTED["alignment"], rtol=1e-4, atol=0)


def test_derivatives_respect_the_clamp():
    prior, latents = load().double(), EXPECTED["w"][:1, 0].double().requires_grad_()
    for layer in prior.layers:
        layer.clamp = 0.5
    assert torch.autograd.gradcheck(
        lambda w: prior.decode(w).mean((2, 3)), latents, check_forward_ad=True, eps=1e-8, atol=1e-4
    )


def test_pushed_tangents_are_the_gradients_of_each_row():
    prior = load()
    for layer in (*prior.layers, *prior.colours):
        layer.clamp = 0.8

    def decode(latents):
        return prior.decode(latents)[:, :, ::16, ::16]

    latents, tangents = EXPECTED["w_plus"], torch.randn(3, *EXPECTED["w_plus"].shape)
    pushed = torch.vmap(lambda one: torch.func.jvp(decode, (latents,), (one,))[1])(tangents)
    twice_reversed = [torch.autograd.functional.jvp(decode, latents, one)[1] for one in tangents]
    torch.testing.assert_close(pushed, torch.stack(twice_reversed), rtol=1e-3, atol=1e-4)
    assert (pushed != 0).any()


def test_a_rosinality_checkpoint_of_the_same_weights_draws_the_same(tmp_path):
    nvidia, theirs = read_generator(PKL).tensors, {}
    for index in range(8):
        theirs |= {f"style.{index + 1}.{part}": nvidia[f"mapping.fc{index}.{part}"] for part in ("weight", "bias")}
    theirs["input.input"] = nvidia["synthesis.b4.const"][None]
    layers = {"conv1": "b4.conv1", "convs.0": "b8.conv0", "convs.1": "b8.conv1", "convs.2": "b16.conv0"}
    layers |= {"convs.3": "b16.conv1", "convs.4": "b32.conv0", "convs.5": "b32.conv1"}
    colours = {"to_rgb1": "b4.torgb", "to_rgbs.0": "b8.torgb", "to_rgbs.1": "b16.torgb", "to_rgbs.2": "b32.torgb"}
    for number, (name, source) in enumerate((layers | colours).items()):
        own = {key.removeprefix(f"synthesis.{source}."): value for key, value in nvidia.items()}
        theirs[f"{name}.conv.weight"] = own["weight"][None]
        theirs |= {f"{name}.conv.modulation.{part}": own[f"affine.{part}"] for part in ("weight", "bias")}
        if name in colours:
            theirs[f"{name}.bias"] = own["bias"].view(1, 3, 1, 1)
        else:
            theirs |= {f"{name}.activate.bias": own["bias"], f"{name}.noise.weight": own["noise_strength"][None]}
            theirs[f"noises.noise_{number}"] = own["noise_const"][None, None]
    torch.save({"g_ema": theirs}, tmp_path / "generator.pt")
    prior = load(tmp_path / "generator.pt")
    matches(2 * prior.decode(prior.latents(EXPECTED["z"])) - 1, "image")


class Smuggled:
    """A payload inside the bytes that torch's own storage loader would unpickle without restriction."""

    def __init__(self, trap):
        buffer = io.BytesIO()
        torch.save(trap, buffer, _use_new_zipfile_serialization=False)
        self.data = buffer.getvalue()

    def __reduce__(self):
        return torch.storage._load_from_bytes, (self.data,)


@pytest.mark.parametrize("wrap", [lambda trap: trap, Smuggled])
def test_a_pickle_runs_no_code(tmp_path, wrap):
    (tmp_path / "bad.pkl").write_bytes(pickle.dumps({"G_ema": wrap(Trap(os.mkdir, str(tmp_path / "sprung")))}))
    with pytest.raises(InputError):
        load(tmp_path / "bad.pkl")
    assert not (tmp_path / "sprung").exists()


def test_a_tensorflow_file_is_refused_by_name(tmp_path):
    (tmp_path / "old.pkl").write_bytes(b"\x80\x03cdnnlib.tflib.network\nNetwork\n.")
    with pytest.raises(InputError, match="TensorFlow"):
        load(tmp_path / "old.pkl")


@given(st.floats(0, 1, exclude_max=True), st.integers(0, 255), st.booleans())
def test_a_damaged_pickle_loads_or_is_explained(tmp_path_factory, place, byte, cut):
    data, path = bytearray(PKL.read_bytes()), tmp_path_factory.getbasetemp() / "damaged.pkl"
    position = math.floor(place**3 * len(data))
    data[position] = byte
    path.write_bytes(data[:position] if cut else data)
    with contextlib.suppress(InputError):
        assert load(path).noise_size == 32 and not cut


def test_named_weights_download_once_with_their_licence(server, capsys):
    shutil.copy(PKL, server.folder / "ffhq.pkl")
    with pytest.raises(Unavailable, match="offline"):
        load("ffhq", url=server.url, offline=True)
    assert server.requests == []
    matches(2 * load("ffhq", url=server.url).decode(EXPECTED["w"]) - 1, "image")
    assert "non-commercial" in capsys.readouterr().err
    assert load("ffhq", url=server.url, offline=True).weights.source.endswith("/ffhq.pkl")
    assert server.requests == ["/ffhq.pkl"]


@pytest.mark.parametrize(("folder", "message"), [("torn", "cut short"), ("absent", "not found")])
def test_a_failed_download_leaves_nothing_in_the_cache(server, tmp_path, folder, message):
    (server.folder / "torn").mkdir()
    shutil.copy(PKL, server.folder / "torn" / "ffhq.pkl")
    with pytest.raises(Unavailable, match=message):
        load("ffhq", url=f"{server.url}/{folder}")
    assert not [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]


def searched(prior, **host):
    """The first image that a search draws, that image as it is handed in, and where the search ends."""
    framed, rng, drawn = FramedPrior(prior, 32, CPU), Streams.keyed(range(2)), []
    context = InversionContext(
        prior=framed,
        public=None,
        artefacts={},
        rng=rng,
        target=SimpleNamespace(batch=2),
        classes=None,
        host=Host(CPU, **host),
    )
    start, goal = framed.sample(rng, 1), framed.images(framed.sample(rng, 1))
    stage = Stage(
        name="test",
        start={"latents": start},
        render=lambda step: drawn.append(framed.decode(step["latents"])) or drawn[-1],
        loss=lambda images, rows: (images - goal[rows]).square().sum((1, 2, 3)),
        steps=20,
        optimiser=partial(torch.optim.Adam, lr=0.02),
    )
    losses = context.descend(stage).losses
    return drawn[0].detach(), framed.decode(start), losses[:, -1] / losses[:, 0]


def test_only_a_search_draws_in_bfloat16_and_it_gets_as_far(monkeypatch):
    monkeypatch.setattr(Host, "has_bfloat16", True)
    (rough, handed_in, left), (exact, same, exactly_left) = searched(load()), searched(load(), keeps_float32=True)
    assert torch.equal(exact, same) and torch.equal(handed_in, exact) and rough.dtype == torch.float32
    assert 1e-4 < (rough - exact).std() / exact.std() < 0.03
    assert exactly_left.max() < 0.8 and left.tolist() == pytest.approx(exactly_left.tolist(), rel=0.05)


def test_a_generator_that_disagrees_in_bfloat16_stays_in_float32(monkeypatch):
    monkeypatch.setattr(Host, "has_bfloat16", True)
    prior = load()
    decode = prior.decode
    prior.decode = lambda latents: decode(latents) * (0.8 if draws_in_bfloat16() else 1)
    drawn, handed_in, _ = searched(prior)
    assert torch.equal(drawn, handed_in)
