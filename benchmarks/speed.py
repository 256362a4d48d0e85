"""`make bench`: the tuned path beside the baseline, as ratios within one run."""

import argparse
import time
from dataclasses import replace
from functools import cache, partial

import torch
from torchvision.models import resnet18

import mia_eval
from benchmarks import baseline
from benchmarks.generators import random_stylegan2
from mia_eval.engine.work import feature_error
from mia_eval.networks.catalogue import build
from mia_eval.sdk import (
    ClientView,
    FramedPrior,
    Host,
    InversionContext,
    ReconstructionContext,
    Streams,
    TargetView,
    Weights,
)
from mia_eval.support.precision import true_float32
from mia_eval.target.access import Client, Target
from mia_eval.target.classifier import Classifier, Preprocessing
from mia_eval.target.cuts import cut_at, operations
from mia_eval_builtin import PPA, RMLE, TAA
from mia_eval_builtin.priors.stylegan2_network import StyleGAN2Prior

STEPS = 3
TF32 = "baseline with TF32"
ARCHITECTURES = {"resnet18": 50, "densenet121": 10, "vit_tiny_patch16_224": 10}  # with the views on a CPU


def race(runners, device, repeats):
    """Each runner's best time, in seconds. They take turns, so that a drift in speed falls on all alike."""
    times = {name: [] for name in runners}
    for _ in range(repeats):
        for name, run in runners.items():
            started = time.perf_counter()
            run()
            if device.type != "cpu":
                torch.accelerator.synchronize()
            times[name].append(time.perf_counter() - started)
    return {name: min(values) for name, values in times.items()}


@cache
def throughput(device, dtype):
    """Operations a second, in the faster of a large matrix product and a wide convolution."""
    scale = 1 if device.type == "cpu" else 4
    matrix = torch.randn(2048 * scale, 2048 * scale).to(device, dtype)
    maps, kernel = (
        torch.randn(shape).to(device, dtype, memory_format=torch.channels_last)
        for shape in ((32 * scale**2, 256, 28, 28), (256, 256, 3, 3))
    )
    runners = {
        2 * len(matrix) ** 3: lambda: matrix @ matrix,
        2 * maps.numel() * kernel[0].numel(): lambda: torch.conv2d(maps, kernel, padding=1),
    }
    return max(work / seconds for work, seconds in race(runners, device, 5).items())


def with_tf32(runners, host):
    """On CUDA, the baseline also runs as PyTorch would by default, with its convolutions rounded to TF32."""
    rounded = torch.backends.cudnn.flags(enabled=True, allow_tf32=True)(runners["baseline"])
    return runners | ({TF32: rounded} if host.device.type == "cuda" else {})


def step(host, arch, size, candidates, views, repeats, stylegan2=None):
    torch.manual_seed(0)
    model = build(arch, 100, size).eval().requires_grad_(False).to(host.device)
    if stylegan2:
        prior, plain = both_stylegan2s(host, stylegan2, size)
    else:
        prior = FramedPrior(mia_eval.load_prior("linear", device=str(host.device)), size, host.device)
        plain = prior.decode
    rng, labels = Streams.keyed(range(candidates), host.device), torch.arange(candidates, device=host.device)
    latents = prior.sample(rng, 1)
    attack = PPA(preset="published", steps=STEPS, smoother=TAA(samples=views))
    runners = {
        "baseline": partial(baseline.ppa_with_taa, model, plain, latents, labels, size=size, views=views, steps=STEPS)
    }
    for bfloat16 in {False, host.has_bfloat16}:
        classifier = Classifier(model, Preprocessing(size, (0.5,) * 3, (0.5,) * 3))
        target = Target.prepare(classifier, prior.images(prior.sample(rng[:1], 16)), bfloat16=bfloat16)
        view = TargetView(target, attack.access)
        own = replace(host, keeps_float32=not bfloat16)
        context = InversionContext(
            prior=prior, public=None, artefacts={}, rng=rng, host=own, target=view, classes=labels
        )
        runners[target.tuned.precision] = partial(
            context.descend, attack.stage(context, latents, attack.objective(context, labels))
        )
    seconds = {name: whole / STEPS for name, whole in race(with_tf32(runners, host), host.device, repeats).items()}
    named = f"StyleGAN2 of {stylegan2.resolution} pixels" if stylegan2 else "bundled prior"
    show(f"PPA + TAA step, {arch} at {size}, {named}, {candidates} candidates, {views} views", seconds)
    if stylegan2:
        return
    work = 2 * operations(classifier, prior.images(latents[:1])) * candidates * views  # there, and back to the input
    for name in seconds.keys() - {"baseline", TF32}:
        peak = throughput(host.device, getattr(torch, name))
        share, bound = work / seconds[name] / peak, seconds["baseline"] * peak / work
        print(
            f"    {name}: {share:.0%} of the machine's {peak / 1e9:,.0f} GFLOPS, all of which would give {bound:.1f}×"
        )


def reconstruction(host, split, steps, repeats):
    torch.manual_seed(0)
    model = resnet18(num_classes=100).eval().requires_grad_(False).to(host.device)
    prior = FramedPrior(mia_eval.load_prior("linear", device=str(host.device)), 64, host.device)
    rng, attack = Streams.keyed(range(40), host.device), RMLE(steps=steps, restraint=1)
    images = prior.images(prior.sample(rng, 1))
    names = [name for name, _ in model.named_children()]
    plain = torch.nn.Sequential(*list(model.children())[: names.index(split) + 1])
    sent = plain(2 * images - 1)
    runners = {"baseline": partial(baseline.rmle, plain, sent, size=64, steps=steps)}
    cut = cut_at(Classifier(model, Preprocessing(64, (0.5,) * 3, (0.5,) * 3)), split, images[:2])
    for bfloat16 in {False, host.has_bfloat16}:
        client = Client.prepare(cut, images[:8], bfloat16=bfloat16)
        view = ClientView(client, attack.access)
        context = ReconstructionContext(
            prior=prior, public=None, artefacts={}, rng=rng, client=view, mismatch=feature_error
        )
        runners[client.tuned.precision] = partial(attack.run, context, sent)
    show(f"rmle at {split}, 40 images, {steps} steps", race(with_tf32(runners, host), host.device, repeats))


def both_stylegan2s(host, parameters, size):
    """Our prior, and the baseline's `decode`."""
    generator = StyleGAN2Prior(parameters, Weights("random", "none", "")).to(host.device)
    prior = FramedPrior(generator, size, host.device)
    tensors = {name: tensor.to(host.device) for name, tensor in parameters.tensors.items()}
    return prior, lambda latents: prior.frame(baseline.stylegan2(tensors, latents))


def alignment(host, parameters, size, repeats):
    (prior, plain), rng = both_stylegan2s(host, parameters, size), Streams.keyed([0], host.device)
    latents, gradients, scores = prior.sample(rng, 1), rng.normal(3, size, size), {}
    chunk = 32 if parameters.resolution <= 256 else 4  # what fits in memory
    ways = {
        "baseline": lambda: baseline.alignment(plain, latents[0], gradients[0], chunk),
        "ours": lambda: mia_eval.alignment_score(prior.decode, latents, gradients),
    }
    runners = {name: lambda name=name: scores.update({name: float(ways[name]())}) for name in ways}
    show(
        f"Alignment, StyleGAN2 of {parameters.resolution} pixels, shown at {size}", race(runners, host.device, repeats)
    )
    print("    scores:", ", ".join(f"{score:.6f}" for score in scores.values()))


def show(title, seconds):
    def told(name):
        others = f", {seconds[TF32] / seconds[name]:.2f}× the TF32 one" if TF32 in seconds else ""
        ratios = "" if name in ("baseline", TF32) else f" ({seconds['baseline'] / seconds[name]:.2f}×{others})"
        return f"{name} {seconds[name]:.3g} s{ratios}"

    print(f"{title}: {', '.join(map(told, seconds))}", flush=True)


@true_float32()  # as in an audit
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device")
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--only", choices=["step", "reconstruction", "alignment"])
    parser.add_argument("--archs", nargs="+", default=ARCHITECTURES)
    options = parser.parse_args()
    host = Host.choose(options.device)
    is_cuda = host.device.type == "cuda"
    name = torch.cuda.get_device_name(host.device) if is_cuda else host.device
    print(f"torch {torch.__version__} on {name}, {torch.get_num_threads()} threads")
    if options.only in (None, "step"):
        for arch in options.archs:
            views, few = (ARCHITECTURES.get(arch, 10), 8) if host.device.type == "cpu" else (50, 20)
            step(host, arch, 64, 20, views, options.repeats)
            step(host, arch, 224, few, views, options.repeats)
        full = random_stylegan2(1024) if is_cuda else random_stylegan2(64, channel_base=2048)
        step(host, "resnet18", 224 if is_cuda else 64, 10, 2, options.repeats, full)
    if options.only in (None, "reconstruction"):
        for split in ("layer2", "layer4"):
            reconstruction(host, split, 20, options.repeats)
    if options.only in (None, "alignment"):
        alignment(host, random_stylegan2(64, channel_base=2048), 64, options.repeats)
        alignment(host, random_stylegan2(256, channel_base=2048), 224, options.repeats)
        if is_cuda:
            alignment(host, random_stylegan2(1024), 224, 1)


if __name__ == "__main__":
    main()
