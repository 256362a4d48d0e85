"""The largest jobs, each in a process of its own, with its time and peak memory."""

import argparse
import resource
import time
from pathlib import Path

import torch
from torchvision.models import resnet18

import mia_eval
from benchmarks.generators import random_stylegan2
from mia_eval.engine.cast import Cast
from mia_eval.profile.loading import ProfileSource
from mia_eval.sdk import FramedPrior, ImageSet, InversionContext, Streams, Tangents, TargetView, Weights, load_photos
from mia_eval.target.access import Target
from mia_eval.target.classifier import Classifier, Preprocessing
from mia_eval_builtin.priors.stylegan2_network import StyleGAN2Prior

CPU = torch.device("cpu")


def classifier(size):
    torch.manual_seed(0)
    return Classifier(
        resnet18(num_classes=100).eval().requires_grad_(False), Preprocessing(size, (0.5,) * 3, (0.5,) * 3)
    )


def told(what, started):
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"{what}: {time.process_time() - started:.0f} core-seconds, {memory:.1f} GB so far", flush=True)


def stylegan2(_):
    """A step of faces-hires for one class, and an alignment score, with 1024 pixels and random weights."""
    generator = StyleGAN2Prior(random_stylegan2(1024), Weights("random", "none", ""))
    generator.crop = 800 / 1024
    prior, attack = (
        FramedPrior(generator, 224, CPU),
        Cast.of(ProfileSource.read("faces-hires").resolve()).inverters["ppa"],
    )
    rng, labels = Streams.keyed(range(attack.candidates)), torch.zeros(attack.candidates, dtype=torch.long)
    view = TargetView(Target.prepare(classifier(224), torch.rand(8, 3, 224, 224), bfloat16=False), attack.access)
    context = InversionContext(prior=prior, public=None, artefacts={}, rng=rng, target=view, classes=labels)
    latents, started = prior.sample(rng, 1), time.process_time()
    context.descend(attack.model_copy(update={"steps": 1}).stage(context, latents, attack.objective(context, labels)))
    told(f"A step of {attack.candidates} candidates", started)
    started = time.process_time()
    told(
        f"A score of {float(mia_eval.alignment_score(prior.decode, latents[:1], rng[:1].normal(3, 224, 224))):.4f}",
        started,
    )


def vae(options):
    """The training-time score of one photograph, with Stable Diffusion's VAE."""
    size, prior = options.size, mia_eval.load_prior("vae", size=options.size)
    image = (load_photos(ImageSet.open(options.images, labelled=False).photos[:1], size) / 255).requires_grad_()
    gradient, latent = torch.autograd.grad(classifier(size)(image).sum(), image)[0], prior.encode(image.detach())
    started = time.process_time()
    told(f"A score of {float(mia_eval.alignment_score(prior.decode, latent, gradient)):.5f}", started)
    if size <= 64:
        started = time.process_time()
        told(
            f"With no Jacobian, {float(Tangents(prior.decode, 1, matrix_free=True).score(latent, gradient)):.5f}",
            started,
        )
        steps, started = 3e-3 * torch.eye(latent.shape[1]), time.process_time()
        columns = torch.cat([prior.decode(latent + part) - prior.decode(latent - part) for part in steps.split(8)])
        basis = torch.linalg.svd(columns.flatten(1).T.double(), full_matrices=False)[0]
        told(
            f"By the SVD of finite differences, {(gradient.flatten().double() @ basis).norm() / gradient.norm():.5f}",
            started,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["stylegan2", "vae"])
    parser.add_argument("--images", type=Path, help="For vae: photographs, of which the first is used.")
    parser.add_argument("--size", type=int, default=64)
    options = parser.parse_args()
    {"stylegan2": stylegan2, "vae": vae}[options.job](options)


if __name__ == "__main__":
    main()
