"""The image files in a folder or a zip."""

import os
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path, PurePosixPath

from mia_eval.support.errors import InputError, gist

Reader = Callable[[], bytes]

SUFFIXES = (".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".pnm", ".ppm", ".tif", ".tiff", ".webp")
# Images too, so they are counted among the unreadable and not passed over as stray files.
UNREAD_SUFFIXES = (".dcm", ".dicom", ".heic", ".heif", ".jp2", ".jxl", ".nii", ".cr2", ".nef", ".dng", ".arw")

_LARGEST_FILE = 256 << 20
_MOST_EXPANSION, _ALWAYS_ALLOWED = 200, 1 << 30


def is_image(name: PurePosixPath) -> bool:
    return name.suffix.lower() in (*SUFFIXES, *UNREAD_SUFFIXES)


def files_in(root: Path) -> dict[PurePosixPath, Reader]:
    """Every file that is not hidden, in a folder, a zip or a folder inside a zip."""
    found = ((name, partial(read_file, root / name)) for name in _walk(root)) if root.is_dir() else _members(root)
    return {name: read for name, read in found if not any(map(_is_hidden, name.parts))}


def _is_hidden(part: str) -> bool:
    return part.startswith(".") or part in ("__MACOSX", "@eaDir")


def _members(root: Path) -> Iterator[tuple[PurePosixPath, Reader]]:
    holder = next((path for path in (root, *root.parents) if path.is_file()), None)
    if holder is None:
        raise InputError(f"{root} does not exist.", "Give a folder or a zip of images, or a list of files and labels.")
    try:
        try:
            archive = zipfile.ZipFile(holder, metadata_encoding="utf-8")  # macOS writes UTF-8 without saying so
        except UnicodeDecodeError:
            archive = zipfile.ZipFile(holder)
    except zipfile.BadZipFile:
        raise InputError(
            f"{holder} is neither a folder, a whole zip nor a label list (.csv, .tsv, .txt).",
            "Unpack it, and give the folder.",
        ) from None
    members = [(PurePosixPath(member.filename.replace("\\", "/")), member) for member in archive.infolist()]
    sizes = [member.file_size for name, member in members if is_image(name)]
    if sum(sizes) > max(_ALWAYS_ALLOWED, _MOST_EXPANSION * holder.stat().st_size):
        raise InputError(
            f"{holder} expands to {sum(sizes) / 1e9:.1f} GB, past the limit of {_MOST_EXPANSION} times its size.",
            "If you trust it, unpack it and give the folder.",
        )
    inside = root.relative_to(holder).as_posix()
    for name, member in members:
        if not member.is_dir() and name.is_relative_to(inside):
            yield name.relative_to(inside), partial(_read_member, archive, member)


def _walk(root: Path) -> Iterator[PurePosixPath]:
    def refuse(error: OSError) -> None:
        raise InputError(f"{error.filename} cannot be read: {error.strerror}.", "Check its permissions.")

    for name, folders, files in os.walk(root, followlinks=True, onerror=refuse):
        folder = Path(name)
        if folder != root and folder.is_symlink() and any(folder.samefile(above) for above in folder.parents):
            folders.clear()  # a link to a folder above would never end
            continue
        folders[:] = [one for one in folders if not _is_hidden(one)]
        inside = PurePosixPath(folder.relative_to(root).as_posix())
        yield from (inside / file for file in files)


def read_file(path: Path) -> bytes:
    if not path.is_file():  # a broken link, or a pipe that would never answer
        raise OSError("there is no such file")
    _check_size(str(path), path.stat().st_size)
    return path.read_bytes()


def _read_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bytes:
    _check_size(f"{archive.filename}/{member.filename}", member.file_size)
    try:
        with archive.open(member) as file:
            return file.read(member.file_size + 1)  # with no bound, a size that lies would be inflated whole
    except (zipfile.BadZipFile, zlib.error, RuntimeError, EOFError) as error:
        raise OSError(gist(error)) from None


def _check_size(name: str, size: int) -> None:
    if size > _LARGEST_FILE:
        raise InputError(f"{name} is past the limit of {_LARGEST_FILE >> 20} MB a file.", "Shrink or remove it.")
