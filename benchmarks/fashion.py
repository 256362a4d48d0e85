"""The `images` profile on Fashion-MNIST (Xiao, Rasul and Vollgraf 2017), from Debian's dataset-fashion-mnist."""

import argparse
import gzip
from pathlib import Path

import numpy as np
from PIL import Image

import mia_eval

SOURCE = Path("/usr/share/datasets/fashion-mnist")


def write_fashion(folder, each, size=(28, 28), source=SOURCE):
    """`each` images a class in `train/` and in `test/`, and as many again in `public/`. `size` is height and width."""
    images = np.frombuffer(gzip.decompress((source / "train-images-idx3-ubyte.gz").read_bytes()), np.uint8, offset=16)
    labels = np.frombuffer(gzip.decompress((source / "train-labels-idx1-ubyte.gz").read_bytes()), np.uint8, offset=8)
    for label in range(10):
        for part, pictures in zip(
            ("train", "test", "public"),
            np.split(images.reshape(-1, 28, 28)[labels == label][: 3 * each], 3),
            strict=True,
        ):
            (folder / part / str(label)).mkdir(parents=True, exist_ok=True)
            for number, picture in enumerate(pictures):
                Image.fromarray(picture).resize(size[::-1]).save(folder / part / str(label) / f"{number}.png")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("runs/fashion"))
    work = parser.parse_args().work
    for name, each, size, epochs in (("square", 300, (28, 28), 10), ("oblong", 30, (48, 32), 60)):
        folder, model = work / name, work / f"{name}.pt"
        write_fashion(folder, each, size)
        if not model.exists():
            mia_eval.train(folder / "train", model, size=size, set={"epochs": epochs, "augment": False})
        sets = {"private": folder / "train", "holdout": folder / "test", "public": folder / "public"}
        report = mia_eval.audit(model, profile="images", out=work / f"{name}-audit", **sets)
        found = report.inversion
        print(
            f"{name}, {each} images a class: {report.model.accuracy:.0%} accurate; {found.grade}, score "
            f"{found.score:.0f}, p = {found.p_value:.4f}; rank-1 {found.rank1:.0%}; SSIM by depth",
            *(f"{split.attacks[0].ssim:.2f}" for split in report.reconstruction.splits),
            f"; {report.provenance.seconds:.0f} s; failed checks:",
            [check.name for check in report.checks if check.status == "failed"],
            flush=True,
        )


if __name__ == "__main__":
    main()
