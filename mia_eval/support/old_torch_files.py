"""The file format of torch before 1.6, in which NVIDIA's generators and many published weights are still kept.

torch reads it only with an unrestricted unpickler. So it is repacked as an archive, with nothing in it run.
It holds five pickles (a magic number, a version, the system, the contents, the storages' keys) and then each storage.
"""

import io
import pickletools
import zipfile
from collections.abc import Iterator
from typing import IO, Any

from torch.serialization import MAGIC_NUMBER, StorageType


class NotOnlyTensors(ValueError):
    """It is a plain pickle of objects, or refers to more than whole storages, such as a layer's source code."""


def as_archive(file: IO[bytes]) -> io.BytesIO:
    """What `torch.load` can read with `weights_only`."""
    first = {name: value for name, value, _ in _operations(file)}
    if MAGIC_NUMBER not in first.values():
        raise NotOnlyTensors if first.keys() & {"GLOBAL", "STACK_GLOBAL"} else ValueError("it has no magic number")
    for _ in ("version", "system"):  # read, and passed over
        list(_operations(file))
    start, operations = file.tell(), list(_operations(file))
    length = file.tell() - start
    file.seek(start)
    contents, kinds, cuts = file.read(length), {}, [-1]
    for at, (name, _, _) in enumerate(operations):
        if name == "BINPERSID":
            match operations[at - 7 : at]:
                case [(_, "storage", _), (_, str(kind), _), (_, key, _), _, _, ("NONE", _, view), ("TUPLE", _, _)]:
                    kinds[key] = StorageType(kind.removeprefix("torch ")).dtype
                    cuts.append(view - start)  # an archive's references lack this last field
                case _:
                    raise NotOnlyTensors
    pieces = (contents[cut + 1 : end] for cut, end in zip(cuts, [*cuts[1:], length], strict=True))
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        archive.writestr("archive/version", "3")
        archive.writestr("archive/data.pkl", b"".join(pieces))
        for key in [value for _, value, _ in _operations(file) if isinstance(value, str)]:
            size = int.from_bytes(file.read(8), "little") * kinds.pop(key).itemsize
            if len(values := file.read(size)) < size:
                raise EOFError
            archive.writestr(f"archive/data/{key}", values)
    packed.seek(0)
    return packed


def _operations(file: IO[bytes]) -> Iterator[tuple[str, Any, int]]:
    """The next pickle's operations, each with its argument and its place. The memo is looked up, and left out."""
    memo, last = dict[object, Any](), None
    for operation, argument, place in pickletools.genops(file):
        if operation.name.endswith("PUT"):
            memo[argument] = last
        else:
            last = memo.get(argument) if operation.name.endswith("GET") else argument
            yield operation.name, last, place or 0
