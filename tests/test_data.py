import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from mia_eval import InputError
from mia_eval.data.pixels import read_image
from mia_eval.data.sets import ImageSet, load_photos
from tests.helpers import random_images, save_images


@pytest.fixture
def folder(tmp_path):
    for seed, name in enumerate(["ann", "bob", "zoë"]):
        save_images(tmp_path / "people" / name, random_images(2, 8, seed))
    return tmp_path / "people"


def test_a_folder_and_its_zips_hold_the_same(folder, tmp_path):
    expected = ImageSet.open(folder, labelled=True)
    for stray in (".DS_Store", "ann/._0000.png", "__MACOSX/ann/0000.png", "ann/notes.txt"):
        (folder / stray).parent.mkdir(parents=True, exist_ok=True)
        (folder / stray).write_text("not an image")
    (folder / "ann" / "up").symlink_to(folder)
    assert ImageSet.open(folder, labelled=True).sha256 == expected.sha256
    (folder / "ann" / "up").unlink()
    flat = shutil.make_archive(tmp_path / "flat", "zip", folder)
    wrapped = shutil.make_archive(tmp_path / "wrapped", "zip", tmp_path, "people")
    for path in (flat, wrapped, f"{wrapped}/people"):
        images = ImageSet.open(path, labelled=True)
        assert (list(images.classes), images.sha256) == (["ann", "bob", "zoë"], expected.sha256)


GREY = np.tile(np.arange(0, 256, 16, dtype=np.uint8), (16, 1))


def rotated(path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(GREY).rotate(90).save(path, exif=exif)


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("grey.pgm", Image.fromarray(GREY).save),
        ("deep.png", Image.fromarray(GREY.astype(np.uint16) * 257).save),
        ("alpha.png", Image.fromarray(GREY).convert("RGBA").save),
        ("print.tif", Image.fromarray(GREY).convert("CMYK").save),
        ("palette.gif", Image.fromarray(GREY).convert("P").save),
        ("phone.png", rotated),
    ],
)
def test_every_encoding_gives_the_same_pixels(tmp_path, name, save):
    save(tmp_path / name)
    assert torch.equal(read_image(tmp_path / name, 16), torch.tensor(GREY).expand(3, 16, 16))


def test_a_crop_keeps_the_centre(tmp_path):
    Image.fromarray(np.pad(GREY, ((0, 0), (8, 8)))).save(tmp_path / "wide.png")
    assert torch.equal(read_image(tmp_path / "wide.png", 16, crop=1.0)[0], torch.tensor(GREY))


def test_unreadable_files_are_named_and_counted(folder, capsys):
    whole = (folder / "bob" / "0000.png").read_bytes()
    for name, content in (("torn.png", whole[:60]), ("empty.JPG", b""), ("phone.heic", b"ftypheic")):
        (folder / "bob" / name).write_bytes(content)
    (folder / "ann" / "gone.png").symlink_to("nowhere")
    images = ImageSet.open(folder, labelled=True)
    assert (len(images.photos), len(images.unreadable)) == (6, 4)
    assert "4 of 10" in capsys.readouterr().err and "torn.png" in images.unreadable[-1]
    for file in (folder / "zoë").iterdir():
        file.write_bytes(b"version https://git-lfs.github.com/spec/v1")
    with pytest.raises(InputError, match="no image of zoë that can be read"):
        ImageSet.open(folder, labelled=True)


@pytest.mark.parametrize("name", ["scan.dcm", "IM0001"])
def test_dicom_is_refused_with_the_way_to_convert_it(tmp_path, name):
    (tmp_path / "lung").mkdir()
    (tmp_path / "lung" / name).write_bytes(bytes(128) + b"DICM")
    with pytest.raises(InputError, match="dcmj2pnm"):
        ImageSet.open(tmp_path, labelled=True)


def test_limits(folder, tmp_path):
    Image.new("1", (13_000, 12_000)).save(folder / "ann" / "vast.png")
    with pytest.raises(InputError, match=r"vast\.png is past the limit of 150,000,000 pixels"):
        ImageSet.open(folder, labelled=True)
    with zipfile.ZipFile(tmp_path / "bomb.zip", "w") as archive:
        for number in range(9):
            archive.writestr(f"a/{number}.png", "")
            archive.infolist()[-1].file_size = 200 << 20
    with pytest.raises(InputError, match="past the limit of 200 times"):
        ImageSet.open(tmp_path / "bomb.zip", labelled=True)


def test_a_zip_whose_names_do_not_say_that_they_are_utf8(folder, tmp_path):
    (folder / "zoë").rename(folder / "zo__")
    content = Path(shutil.make_archive(tmp_path / "mac", "zip", folder)).read_bytes()
    (tmp_path / "mac.zip").write_bytes(content.replace(b"zo__", "zoë".encode()))
    assert list(ImageSet.open(tmp_path / "mac.zip", labelled=True).classes) == ["ann", "bob", "zoë"]


def test_faults_are_named(folder):
    with pytest.raises(InputError, match="outside any class folder"):
        ImageSet.open(folder / "ann", labelled=True)
    with pytest.raises(InputError, match="does not exist"):
        ImageSet.open(folder / "nobody", labelled=True)


def test_the_orl_faces_are_whole_and_not_sheared(orl):
    train, test = (ImageSet.open(path, labelled=True) for path in (orl.train, orl.test))
    assert (len(train.classes), len(train.photos), len(test.photos)) == (40, 318, 80)
    # The stray bytes that shear a file are all carriage returns, of value 13.
    counts = torch.bincount(load_photos(train.photos, 92).flatten())
    assert counts[13] < (counts[12] + counts[14]) * 0.6
