"""The priors dcgan and vae. The published layouts are written out here afresh, from their description."""

import json

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional as F

import mia_eval
from mia_eval import InputError
from mia_eval.plugin_kit.conformance import _check
from mia_eval.sdk import ImageSet, Unavailable, load_photos
from mia_eval_builtin import DCGAN, PLGMI, VAE
from tests.helpers import inversion_context, random_images, small_network


def shaken(network):
    torch.manual_seed(0)
    for name, tensor in network.state_dict().items():
        if tensor.is_floating_point():
            tensor.uniform_(0.5, 1.5) if "running_var" in name else tensor.add_(0.05 * torch.randn_like(tensor))
    return network.eval().requires_grad_(False)


def saved(network, path, key="state_dict", prefix="module."):
    torch.save({key: {prefix + name: one for name, one in network.state_dict().items()}}, path)
    return path


class GMIGenerator(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.l1 = nn.Sequential(nn.Linear(100, width * 128, bias=False), nn.BatchNorm1d(width * 128), nn.ReLU())
        up = [nn.ConvTranspose2d(2 * one, one, 5, 2, 2, 1, bias=False) for one in (4 * width, 2 * width, width)]
        blocks = [nn.Sequential(one, nn.BatchNorm2d(one.out_channels), nn.ReLU()) for one in up]
        self.l2_5 = nn.Sequential(*blocks, nn.ConvTranspose2d(width, 3, 5, 2, 2, 1), nn.Sigmoid())

    def forward(self, noise):
        return self.l2_5(self.l1(noise).view(len(noise), -1, 4, 4))


def halving(before, after, kernel=5):
    return nn.Sequential(
        nn.Conv2d(before, after, kernel, 2, kernel // 2), nn.InstanceNorm2d(after, affine=True), nn.LeakyReLU(0.2)
    )


def test_gmis_files_load(tmp_path):
    generator = shaken(GMIGenerator())
    layers = [
        nn.Conv2d(3, 4, 5, 2, 2),
        nn.LeakyReLU(0.2),
        halving(4, 8),
        halving(8, 16),
        halving(16, 32),
        nn.Conv2d(32, 1, 4),
    ]
    critic, noise = shaken(nn.Sequential(*layers)), torch.randn(3, 100)
    prior = mia_eval.load_prior(
        "dcgan", weights=saved(generator, tmp_path / "G.tar"), critic=saved(critic, tmp_path / "D.tar")
    )
    torch.testing.assert_close(prior.decode(prior.latents(noise)), images := generator(noise))
    torch.testing.assert_close(prior.implausibility(images), -critic(images).flatten(), atol=1e-4, rtol=1e-4)
    with pytest.raises(InputError, match="not a whole generator"):
        mia_eval.load_prior("dcgan", weights=tmp_path / "D.tar")
    with pytest.raises(InputError, match="no critic that fits"):
        mia_eval.load_prior("dcgan", weights=tmp_path / "G.tar", critic=tmp_path / "G.tar")


def test_kedmis_discriminator_loads_and_judges_each_image_alone(tmp_path):
    layers = nn.Sequential(halving(3, 64), halving(64, 128), halving(128, 256), halving(256, 256, 3), nn.Flatten())
    nearness = nn.ParameterDict({"T": torch.randn(4096, 64, 50)})
    critic = shaken(nn.ModuleDict({"layers": layers, "mbd1": nearness, "fc_layer": nn.Linear(4160, 7)}))
    files = {"weights": saved(GMIGenerator(), tmp_path / "G.tar"), "critic": saved(critic, tmp_path / "D.tar")}
    images = random_images(2, 64)
    logits = critic.fc_layer(F.pad(layers(images), (0, 64)))  # noise is far from every other image
    found = mia_eval.load_prior("dcgan", **files).implausibility(images)
    torch.testing.assert_close(found, F.softplus(-logits.logsumexp(1)), atol=1e-4, rtol=1e-3)


class PLGGenerator(nn.Module):
    def __init__(self, classes=10, width=2):
        super().__init__()
        self.l1, self.b6, self.conv6 = nn.Linear(128, 256 * width), nn.BatchNorm2d(width), nn.Conv2d(width, 3, 1)
        for number, after in enumerate((8 * width, 4 * width, 2 * width, width), 2):
            block = nn.Module()
            block.c1, block.c2, block.c_sc = (
                nn.Conv2d(2 * after, after, 3, 1, 1),
                nn.Conv2d(after, after, 3, 1, 1),
                nn.Conv2d(2 * after, after, 1),
            )
            block.b1, block.b2 = nn.BatchNorm2d(2 * after, affine=False), nn.BatchNorm2d(after, affine=False)
            for norm in (block.b1, block.b2):
                norm.weights, norm.biases = (nn.Embedding(classes, norm.num_features) for _ in range(2))
            self.add_module(f"block{number}", block)

    def forward(self, noise, labels):
        def normed(norm, values):
            return F.relu(norm(values) * norm.weights(labels)[..., None, None] + norm.biases(labels)[..., None, None])

        values, double = self.l1(noise).view(len(noise), -1, 4, 4), nn.Upsample(scale_factor=2, mode="bilinear")
        for block in (self.block2, self.block3, self.block4, self.block5):
            values = block.c2(normed(block.b2, block.c1(double(normed(block.b1, values))))) + block.c_sc(double(values))
        return self.conv6(F.relu(self.b6(values))).tanh()


def test_plg_mis_file_loads_and_is_searched_in_the_attacked_class(tmp_path):
    generator, noise, labels = shaken(PLGGenerator()), torch.randn(2, 128), torch.tensor([7, 2])
    prior = mia_eval.load_prior("dcgan", weights=saved(generator, tmp_path / "gen.pth.tar", "model", ""))
    latents = prior.latents(torch.cat([noise, F.one_hot(labels, 10)], dim=1))
    torch.testing.assert_close(prior.decode(latents), generator(noise, labels), atol=1e-4, rtol=0)
    attack = PLGMI(gan_steps=0, steps=2, candidates=1)
    result = attack.run(inversion_context(small_network(), attack, prior, labels.tolist(), 64))
    torch.testing.assert_close(
        result.images, generator(result.path[:, -1, :128], labels).clamp(0, 1), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize(("kind", "options"), [("dcgan", {"critic_steps": 1}), ("vae", {"latents": 16})])
def test_a_fitted_generator_learns_and_conforms(kind, options, orl, tmp_path):
    real = load_photos(ImageSet.open(orl.test, labelled=False).photos, 16) / 255

    def distance(steps):
        path = tmp_path / str(steps)
        mia_eval.fit_prior(
            orl.test, path, kind=kind, size=16, set={"steps": steps, "batch": 16, "channels": 16, **options}
        )
        prior = mia_eval.load_prior(kind, weights=path)
        drawn = prior.decode(torch.randn(64, prior.noise_size, generator=torch.Generator().manual_seed(0)))
        return (drawn.mean(0) - real.mean(0)).square().mean()

    assert distance(300) < 0.5 * distance(1)
    assert _check({"dcgan": DCGAN, "vae": VAE}[kind], {"weights": tmp_path / "300"}).status == "passed"
    with pytest.raises(InputError, match=f"is a {kind} prior"):
        mia_eval.load_prior("linear", weights=tmp_path / "300")


def test_fitted_generators_of_format_1(tmp_path):
    """GMI's names, behind a prefix. A VAE's encoder is GMI's critic, with a mean and a deviation for each latent."""
    generator, noise = shaken(GMIGenerator()), torch.randn(2, 100)
    encoder = {"score.weight": torch.zeros(200, 32, 4, 4), "score.bias": torch.arange(200.0)}
    for at, (before, after) in enumerate([(3, 4), (4, 8), (8, 16), (16, 32)]):
        own = halving(before, after).state_dict().items()
        encoder |= {f"layers.{at}.{name}": one for name, one in own if at or name.startswith("0")}
    for kind, parts in {
        "dcgan": {"generator": generator.state_dict()},
        "vae": {"decoder": generator.state_dict(), "encoder": encoder},
    }.items():
        tensors = {f"{part}.{name}": one for part, own in parts.items() for name, one in own.items()}
        save_file(tensors, tmp_path / kind, {"mia_eval": json.dumps({"kind": kind, "format": 1, "licence": "CC0"})})
        torch.testing.assert_close(
            (prior := mia_eval.load_prior(kind, weights=tmp_path / kind)).decode(noise), generator(noise)
        )
    assert torch.equal(prior.encode(random_images(1, 64))[0], torch.arange(100.0))


def test_alignment_with_stable_diffusions_vae_matches_a_direct_svd(orl):
    try:
        prior = mia_eval.load_prior("vae", size=16)
    except Unavailable as error:
        pytest.skip(error.cause)
    image, gradient = (
        load_photos(ImageSet.open(orl.test, labelled=False).photos[:1], 16) / 255,
        random_images(1, 16) - 0.5,
    )
    latent, steps = prior.encode(image), 1e-2 * torch.eye(16)
    columns = (prior.decode(latent + steps) - prior.decode(latent - steps)).flatten(1)
    basis = torch.linalg.svd(columns.T.double(), full_matrices=False)[0]
    expected = (gradient.flatten().double() @ basis).norm() / gradient.norm()
    assert float(mia_eval.alignment_score(prior.decode, latent, gradient)) == pytest.approx(float(expected), rel=0.01)
