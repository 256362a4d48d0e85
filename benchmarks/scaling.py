"""How an audit's time and peak memory grow with ten times the images, and with ten times the classes."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
import zipfile
from io import BytesIO
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from playwright.sync_api import sync_playwright
from torchvision.models import resnet18

QUICK = ["model.size=64", "model.mean=0.5", "model.std=0.5", "framing=fixed", "reconstruction=null", "alignment=null"]


def write_people(path, classes, each):
    rng = np.random.default_rng(0)
    with zipfile.ZipFile(path, "w") as archive:
        for person in range(classes):
            face = rng.integers(0, 200, (8, 8, 3))
            for number in range(each):
                picture = Image.fromarray((face + rng.integers(0, 55, face.shape)).astype(np.uint8))
                picture.resize((112, 112), Image.Resampling.BICUBIC).save(buffer := BytesIO(), "JPEG")
                archive.writestr(f"{person:05}/{number}.jpg", buffer.getvalue())


def measure(folder, classes, each):
    write_people(folder / "people.zip", classes, each)
    torch.save(resnet18(num_classes=classes).state_dict(), folder / "model.pt")
    command = [sys.executable, "-m", "mia_eval", "audit", folder / "model.pt", "--private", folder / "people.zip"]
    command += ["--out", folder / f"{classes}-{each}", *(part for one in QUICK for part in ("--set", one))]
    started = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return time.perf_counter() - started, usage.ru_maxrss / 1e6


def opening(page):
    with sync_playwright() as playwright:
        tab = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        started = time.perf_counter()
        tab.goto(page.as_uri())
        print(f"Its report of {page.stat().st_size / 1e6:.1f} MB opens in {time.perf_counter() - started:.1f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--classes", type=int, default=100)
    parser.add_argument("--each", type=int, default=10)
    parser.add_argument("--only", action="store_true", help="Just that size, and how soon its report opens.")
    options, first = parser.parse_args(), None
    with tempfile.TemporaryDirectory() as folder:
        for classes, each in ((1, 1), (1, 10), (10, 1))[: 1 if options.only else 3]:
            classes, each = classes * options.classes, each * options.each
            seconds, memory = measure(Path(folder), classes, each)
            first = first or seconds
            print(
                f"{classes} classes × {each} images: {seconds:.0f} s ({seconds / first:.1f}×), {memory:.1f} GB",
                flush=True,
            )
        if options.only:
            opening(Path(folder) / f"{classes}-{each}" / "report.html")


if __name__ == "__main__":
    main()
