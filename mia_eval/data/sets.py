"""Sets of images: checked once when opened, and decoded on demand."""

import hashlib
import io
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path, PurePosixPath

import torch
from PIL import ExifTags, Image, UnidentifiedImageError
from torch import Tensor

from mia_eval.data.lists import LIST_SUFFIXES, read_list
from mia_eval.data.pixels import MOST_PIXELS, Size, opened, read_image
from mia_eval.data.places import SUFFIXES, Reader, files_in, is_image, read_file
from mia_eval.support.console import note, progress
from mia_eval.support.errors import InputError, gist, some
from mia_eval.support.files import StrPath, package_folder

_FROM_DICOM = "Convert DICOM files to PNG with the window that the model was trained on: dcmj2pnm +on +Wm IN OUT.png"
_SAMPLE_PHOTOGRAPHS = (
    *("astronaut.png", "camera.png", "chelsea.png", "coffee.png"),
    *("rocket.jpg", "motorcycle_left.png", "coins.png", "ihc.png"),
)
_DECODING_ERRORS = (OSError, ValueError, SyntaxError, EOFError, TypeError)


@dataclass(frozen=True)
class Photo:
    """One image file. `label` names its class, or `tags` its several. `subject` is whom it shows, if a list says."""

    name: str
    label: str
    read: Reader
    tags: tuple[str, ...] = ()
    subject: str = ""

    def load(self, size: Size | None, crop: float | None = None) -> Tensor:
        try:
            return read_image(io.BytesIO(self.read()), size, crop)
        except _DECODING_ERRORS as error:
            raise InputError(f"{self.name} can no longer be read: {gist(error)}.", "Run the command again.") from None

    @cached_property
    def sha256(self) -> bytes:
        return hashlib.sha256(self.read()).digest()

    @cached_property
    def shape(self) -> tuple[int, int]:
        """Its height and width, upright."""
        with opened(io.BytesIO(self.read())) as stored:
            on_its_side = stored.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
            return stored.size if on_its_side else (stored.height, stored.width)

    def fault(self) -> str | None:
        """Why it cannot be read, if it cannot."""
        content = b""
        try:
            content = self.read()
            read_image(io.BytesIO(content), 8)
        except Image.DecompressionBombError:
            raise InputError(
                f"{self.name} is past the limit of {MOST_PIXELS:,} pixels an image.", "Shrink or remove it."
            ) from None
        except UnidentifiedImageError:
            if content.startswith(b"version https://git-lfs"):
                return "a Git LFS pointer"
            return "DICOM" if content[128:132] == b"DICM" else "not an image of a known type" if content else "empty"
        except _DECODING_ERRORS as error:
            return getattr(error, "strerror", None) or gist(error)
        return None


def load_photos(photos: Iterable[Photo], size: Size, crop: float | None = None) -> Tensor:
    """Decode to 8-bit N×3×H×W."""
    return torch.stack([photo.load(size, crop) for photo in photos])


@dataclass(frozen=True)
class ImageSet:
    """`tags` are the labels of a multi-label list. `listed` are a list's labels, as they first appear in it."""

    name: str
    photos: Sequence[Photo]
    unreadable: Sequence[str] = ()
    tags: Sequence[str] = ()
    listed: Sequence[str] = ()

    @classmethod
    def open(
        cls, path: StrPath, *, labelled: bool, images: StrPath | None = None, column: str | None = None
    ) -> ImageSet:
        """Open a folder, a zip, a folder inside a zip, or a label list whose files are beside it or in `images`."""
        root = Path(path).expanduser()
        if root.suffix.lower() in LIST_SUFFIXES and root.is_file():
            return cls._from_list(root, labelled, images, column)._checked()
        everything = files_in(root)
        names = sorted(filter(is_image, everything), key=lambda name: name.parts)
        if not names:
            first = next((Photo("", "", read).fault() for read in everything.values()), None)
            cure = _FROM_DICOM if first == "DICOM" else f"These file types are read: {' '.join(SUFFIXES)}"
            raise InputError(f"{root} holds {'DICOM files, and ' * (first == 'DICOM')}no images that are read.", cure)
        labels = _folder_labels(root, names) if labelled else [""] * len(names)
        photos = [Photo(str(root / name), label, everything[name]) for name, label in zip(names, labels, strict=True)]
        return cls(str(root), photos)._checked()

    @classmethod
    def _from_list(cls, path: Path, labelled: bool, images: StrPath | None, column: str | None) -> ImageSet:
        rows, tags = read_list(path, column, labelled=labelled)
        root, readers = _home(path, [row.file for row in rows], images)
        photos = [
            Photo(str(root / row.file), tidy_name(row.label), readers[row.file], row.tags, row.subject)
            for row in sorted(rows, key=lambda row: (row.label, row.file.parts))
        ]
        return cls(str(path), photos, tags=tags, listed=list(dict.fromkeys(tidy_name(row.label) for row in rows)))

    def _checked(self) -> ImageSet:
        faults = {}
        with progress(f"Reading {Path(self.name).name}", len(self.photos)) as advance:
            for photo in self.photos:
                if fault := photo.fault():
                    faults[photo.name] = fault
                advance(1)
        if not faults:
            return self
        unreadable = [f"{name} ({fault})" for name, fault in faults.items()]
        checked = replace(self, photos=[one for one in self.photos if one.name not in faults], unreadable=unreadable)
        if not checked.photos or (self.classes.keys() != checked.classes.keys()):  # the outputs' order would shift
            emptied = [name for name in self.classes if name not in checked.classes and name and checked.photos]
            raise InputError(
                f"{self.name} has no image{f' of {some(emptied)}' * bool(emptied)} that can be read: "
                f"{some(unreadable)}.",
                _FROM_DICOM if "DICOM" in faults.values() else "Restore those files, or convert them to PNG or JPEG.",
            )
        note(
            f"warning: {len(faults):,} of {len(self.photos):,} images in {self.name} cannot be read, and are left "
            f"out: {some(unreadable, 10)}.",
            style="yellow",
        )
        return checked

    @classmethod
    def samples(cls) -> ImageSet:
        """Photographs that scikit-image ships, for an audit that has no data."""
        folder = (package_folder("skimage") or Path()) / "data"
        photos = [Photo(name, name, (folder / name).read_bytes) for name in _SAMPLE_PHOTOGRAPHS]
        return cls("scikit-image's sample photographs", photos)

    @cached_property
    def classes(self) -> dict[str, list[Photo]]:
        """Each class's photos, in the order that torchvision's ImageFolder gives the classes."""
        classes: dict[str, list[Photo]] = {}
        for photo in self.photos:
            for name in photo.tags if self.tags else [photo.label]:
                classes.setdefault(name, []).append(photo)
        return classes

    @cached_property
    def sha256(self) -> str:
        """A hash of the labels and the contents, wherever they are kept."""
        total = hashlib.sha256()
        for photo in self.photos:
            about = (photo.label, photo.tags, photo.subject) if photo.tags or photo.subject else photo.label
            total.update(ascii(about).encode() + photo.sha256)
        return total.hexdigest()


def tidy_name(name: str) -> str:
    """One spelling for a name that macOS stores decomposed and other systems composed."""
    return unicodedata.normalize("NFC", name)


def _folder_labels(root: Path, names: Sequence[PurePosixPath]) -> list[str]:
    depth = 0  # a zip often wraps the class folders in one folder
    while all(len(name.parts) > depth + 1 and name.parts[depth] == names[0].parts[depth] for name in names):
        depth += 1
    if all(len(name.parts) == depth + 1 for name in names):  # that last folder is the only class
        depth = max(0, depth - 1)
    if loose := [name for name in names if len(name.parts) == depth + 1]:
        raise InputError(
            f"{root} has images outside any class folder: {some(loose)}.",
            "Put each class's images in a folder of its own, such as train/alice/1.jpg, or give a CSV file of labels.",
        )
    return [tidy_name(name.parts[depth]) for name in names]


def _home(
    path: Path, files: Sequence[PurePosixPath], images: StrPath | None
) -> tuple[Path, Mapping[PurePosixPath, Reader]]:
    """Where a list's files are: in `images`, beside the list, or in the one folder beside it that has them."""
    roots = [Path(images).expanduser() if images else path.parent]
    if images and not roots[0].is_dir():
        members = {tidy_name(str(name)): read for name, read in files_in(roots[0]).items()}
        tops = {name.partition("/")[0] for name in members}
        if len(tops) == 1:
            members = {name.partition("/")[2]: read for name, read in members.items()} | members
        absent = partial(read_file, roots[0].parent)
        return roots[0], {file: members.get(tidy_name(str(file)), absent) for file in files}

    def holds_them(root: Path) -> bool:
        return any((root / file).is_file() for file in files[:: 1 + len(files) // 20])

    if not holds_them(roots[0]):
        roots = [folder for folder in sorted(roots[0].iterdir()) if folder.is_dir() and holds_them(folder)]
    if len(roots) != 1:
        raise InputError(
            f"{path} lists files such as {files[0]}, which are "
            + (f"in each of {some(roots)}." if roots else f"not in {images or 'its folder'} or in a folder there."),
            "Say where they are: --set data.images=FOLDER_OR_ZIP",
        )
    return roots[0], {file: partial(read_file, roots[0] / file) for file in files}
