"""Which class each of a model's outputs could stand for."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

from mia_eval.data.sets import ImageSet, tidy_name
from mia_eval.engine.images import Data
from mia_eval.networks.opening import Opened
from mia_eval.support.errors import InputError, some
from mia_eval.support.files import existing_file, read_text

MOST_CLASSES = 1_000_000

Order = tuple[str, ...]


def class_orders(names: Iterable[str]) -> dict[Order, str]:
    """The usual ways to number class folders: 1, 10, 2 as torchvision does, then 1, 2, 10, then ignoring case."""

    def numerically(name: str) -> list[str | int]:
        return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name))]

    plain = sorted(names)
    return _first_of_each(
        (plain, "sorted by name"),
        (sorted(plain, key=numerically), "sorted by number, as measured"),
        (sorted(plain, key=str.casefold), "sorted without case, as measured"),
    )


def possible_orders(
    model: Opened, outputs: int, listed: str | list[str] | None, data: Data, *, binary: bool
) -> dict[Order, str | None]:
    """Each order that accuracy should choose among, with the report's words for it."""
    truth = data.truth
    if outputs > MOST_CLASSES:
        raise InputError(
            f"{model.name} has {outputs:,} outputs, past the limit of {MOST_CLASSES:,} classes.",
            "Audit a copy whose head keeps a random sample of them.",
        )
    if listed is not None:
        names = _read_names(listed) if isinstance(listed, str) else listed
        return {_checked(names, "data.class_names", model.name, outputs, truth): "stated"}
    if model.card:
        if data.private and len(data.private.classes) != outputs:
            raise _mismatch(model.name, outputs, data.private)
        return {_checked(model.card.class_names, model.name, model.name, outputs, truth): "stored"}
    if model.labels and len(model.labels) == outputs:
        counts = Counter(model.labels)  # ImageNet has two cranes
        stored = tuple(tidy_name(name) + f" ({at})" * (counts[name] > 1) for at, name in enumerate(model.labels))
        if truth is None or truth.classes.keys() <= set(stored):
            return {stored: "stored"}
    if truth is None:
        return {tuple(map(str, range(outputs))): None}
    if truth.tags:
        return {_checked(truth.tags, truth.name, model.name, outputs, None): "as the list's columns"}
    return {**_measurable(model.name, outputs, truth, binary)}


def _measurable(name: str, outputs: int, truth: ImageSet, binary: bool) -> dict[Order, str]:
    if len(truth.classes) == outputs:
        plain = sorted(truth.classes)
        return _first_of_each(
            *class_orders(plain).items(),
            (truth.listed or plain, "as first listed, as measured"),
            (plain[::-1] if binary else plain, "with the first class as the positive one, as measured"),
        )
    counted = [(tuple(map(str, range(first, first + outputs))), f"numbered from {first}") for first in (0, 1)]
    fitting = [(order, words) for order, words in counted if truth.listed and truth.classes.keys() <= set(order)]
    if not fitting:
        raise _mismatch(name, outputs, truth)
    return dict(fitting)


def _first_of_each(*orders: tuple[Sequence[str], str]) -> dict[Order, str]:
    found: dict[Order, str] = {}
    for order, words in orders:
        found.setdefault(tuple(order), words)
    return found


def _checked(given: Sequence[str], source: str, model: str, outputs: int, truth: ImageSet | None) -> Order:
    names = tuple(map(tidy_name, given))
    if len(names) != outputs:
        raise InputError(
            f"{model} has {outputs} outputs, but {source} has {len(names)} names.", "Give one name an output."
        )
    if repeated := [one for one, count in Counter(names).items() if count > 1]:
        raise InputError(f"{source} repeats {some(repeated)}.", "Give each output a name of its own.")
    if truth and (unknown := sorted(truth.classes.keys() - set(names))):
        raise InputError(
            f"{truth.name} has classes that {source} does not name: {some(unknown)}.",
            "Rename them, or list the classes in the outputs' order: --set data.class_names=classes.txt",
        )
    return names


def _mismatch(name: str, outputs: int, images: ImageSet) -> InputError:
    kind = "label" if images.listed else "class folder"
    return InputError(
        f"{name} has {outputs} outputs, but {images.name} has {len(images.classes)} {kind}s with images.",
        f"Each output needs one {kind}, in the order used in training.",
        "To map them yourself: --set data.class_names=classes.txt",
        "If the outputs are a face embedding: --set model.outputs=embeddings",
    )


def _read_names(file: str) -> list[str]:
    text = read_text(existing_file(file, "a text file with one class name a line"))
    return [line.strip() for line in text.split("\n") if line.strip()]
