"""Image folders and zips, read on demand."""

import hashlib
import io
import os
import unicodedata
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path, PurePosixPath

import torch
from PIL import Image, UnidentifiedImageError
from torch import Tensor

from mia_eval.data.pixels import read_image
from mia_eval.support.errors import InputError, gist, some
from mia_eval.support.files import StrPath, package_folder

_SUFFIXES = {
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".webp",
    ".bmp",
    ".pgm",
    ".ppm",
    ".pnm",
    ".tif",
    ".tiff",
    ".gif",
    ".avif",
}
_LARGEST_FILE = 256 << 20
_SAMPLE_PHOTOGRAPHS = (
    "astronaut.png",
    "camera.png",
    "chelsea.png",
    "coffee.png",
    "rocket.jpg",
    "motorcycle_left.png",
    "coins.png",
    "ihc.png",
)


@dataclass(frozen=True)
class Photo:
    """One image file. `label` is the name of its class folder, if the set has classes."""

    name: str
    label: str
    read: Callable[[], bytes]

    def load(self, size: int, crop: float | None = None) -> Tensor:
        try:
            return read_image(io.BytesIO(self.read()), size, crop)
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            reason = "it is not an image" if isinstance(error, UnidentifiedImageError) else gist(error)
            raise InputError(f"{self.name} cannot be read: {reason}.", "Replace or remove that file.") from None


def load_photos(photos: Iterable[Photo], size: int, crop: float | None = None) -> Tensor:
    """Decode to 8-bit N×3×size×size."""
    return torch.stack([photo.load(size, crop) for photo in photos])


@dataclass(frozen=True)
class ImageSet:
    name: str
    photos: Sequence[Photo]

    @classmethod
    def open(cls, path: StrPath, *, labelled: bool) -> "ImageSet":
        """Index a folder, a zip or a folder inside a zip. A labelled set has one folder a class."""
        root = Path(path).expanduser()
        files = sorted(_files(root), key=lambda file: file[0].parts)
        if not files:
            raise InputError(f"{root} holds no images.", f"These file types are read: {' '.join(sorted(_SUFFIXES))}")
        if not labelled:
            return cls(str(root), [Photo(str(root / name), "", read) for name, read in files])
        if loose := [name for name, _ in files if len(name.parts) == 1]:
            raise InputError(
                f"{root} has images outside any class folder: {some(loose)}.",
                "Put each class's images in a folder of its own, such as train/alice/1.jpg.",
            )
        depth = 0  # a zip often wraps the class folders in one folder
        while all(len(name.parts) > depth + 2 and name.parts[depth] == files[0][0].parts[depth] for name, _ in files):
            depth += 1
        return cls(str(root), [Photo(str(root / name), tidy_name(name.parts[depth]), read) for name, read in files])

    @classmethod
    def samples(cls) -> "ImageSet":
        """Photographs that scikit-image ships, for an audit that has no data."""
        folder = (package_folder("skimage") or Path()) / "data"
        photos = [Photo(name, name, (folder / name).read_bytes) for name in _SAMPLE_PHOTOGRAPHS]
        return cls("scikit-image's sample photographs", photos)

    @cached_property
    def classes(self) -> dict[str, list[Photo]]:
        """Each class's photos, in the order that torchvision's ImageFolder gives the classes."""
        classes: dict[str, list[Photo]] = {}
        for photo in self.photos:
            classes.setdefault(photo.label, []).append(photo)
        return classes

    @cached_property
    def sha256(self) -> str:
        """A hash of the labels and the contents, wherever they are kept."""
        total = hashlib.sha256()
        for photo in self.photos:
            total.update(ascii(photo.label).encode() + hashlib.sha256(photo.read()).digest())
        return total.hexdigest()


def tidy_name(name: str) -> str:
    """One spelling for a name that macOS stores decomposed and other systems composed."""
    return unicodedata.normalize("NFC", name)


def _is_image(name: PurePosixPath) -> bool:
    hidden = any(part.startswith(".") or part == "__MACOSX" for part in name.parts)
    return name.suffix.lower() in _SUFFIXES and not hidden


def _files(root: Path) -> Iterator[tuple[PurePosixPath, Callable[[], bytes]]]:
    if root.is_dir():
        yield from ((name, partial(_read_file, root / name)) for name in _walk(root) if _is_image(name))
        return
    holder = next((path for path in (root, *root.parents) if path.is_file()), None)
    if holder is None:
        raise InputError(f"{root} does not exist.", "Give a folder or a zip of images.")
    try:
        archive = zipfile.ZipFile(holder)
    except zipfile.BadZipFile:
        raise InputError(
            f"{holder} is neither a folder nor a whole zip.", "Give a folder or a zip of images."
        ) from None
    inside = root.relative_to(holder).as_posix()
    for member in archive.infolist():
        name = PurePosixPath(member.filename.replace("\\", "/"))
        if not member.is_dir() and name.is_relative_to(inside) and _is_image(name.relative_to(inside)):
            yield name.relative_to(inside), partial(_read_member, archive, member)


def _walk(root: Path) -> Iterator[PurePosixPath]:
    def refuse(error: OSError) -> None:
        raise InputError(f"{error.filename} cannot be read: {error.strerror}.", "Check its permissions.")

    for name, folders, files in os.walk(root, followlinks=True, onerror=refuse):
        folder = Path(name)
        if folder != root and folder.is_symlink() and any(folder.samefile(above) for above in folder.parents):
            folders.clear()  # a link to a folder above would never end
            continue
        yield from (PurePosixPath((folder / file).relative_to(root).as_posix()) for file in files)


def _read_file(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.", "Replace or remove that file.") from None


def _read_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bytes:
    name = f"{archive.filename}/{member.filename}"
    if member.file_size > _LARGEST_FILE:
        raise InputError(f"{name} expands past the limit of {_LARGEST_FILE >> 20} MB an image.", "Remove it.")
    try:
        return archive.read(member)
    except (zipfile.BadZipFile, zlib.error, RuntimeError) as error:
        raise InputError(f"{name} cannot be read: {gist(error)}.", "Unpack the zip, and give the folder.") from None
