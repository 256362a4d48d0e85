"""Does `prior fit --kind stylegan2` learn faces? A face detector looks at its samples before and after training."""

import argparse
import time
from pathlib import Path

import torch
from torchvision.utils import save_image

import mia_eval
from mia_eval.data.faces import face_detector
from mia_eval.sdk import ImageSet, Streams, load_photos, resize

SIZE, SAMPLES = 32, 200


def describe(title, images):
    detector = face_detector(40)
    confidence = (detector.detect(image.permute(1, 2, 0))[1][0] or 0 for image in 255 * resize(images, 96))
    share = sum(one > 0.9 for one in confidence) / len(images)
    print(f"{title}: a face in {share:.0%}, spread {images.std(0).mean():.3f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("public", type=Path)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--work", type=Path, default=Path("runs/generator"))
    options = parser.parse_args()
    describe("real", load_photos(ImageSet.open(options.public, labelled=False).photos[:SAMPLES], SIZE) / 255)
    for steps in (1, options.steps):
        path, started = options.work / f"{steps}.safetensors", time.perf_counter()
        if not path.exists():
            recipe = {"steps": steps, "batch": 16, "channels": 64, "depth": 2}
            mia_eval.fit_prior(options.public, path, kind="stylegan2", size=SIZE, set=recipe)
        prior = mia_eval.load_prior("stylegan2", weights=path)
        with torch.no_grad():
            images = prior.decode(prior.latents(Streams.keyed(range(SAMPLES)).normal(prior.noise_size))).clamp(0, 1)
        describe(f"{steps} steps, {time.perf_counter() - started:.0f} s", images)
        save_image(images[:48], path.with_suffix(".png"), nrow=12)


if __name__ == "__main__":
    main()
