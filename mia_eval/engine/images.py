"""The three sets of images that an audit may be given."""

from dataclasses import dataclass, replace

import numpy as np

from mia_eval.data.sets import ImageSet
from mia_eval.profile.schema import DataOptions
from mia_eval.support.errors import InputError, some
from mia_eval.support.files import StrPath


@dataclass(frozen=True)
class Data:
    private: ImageSet | None = None
    holdout: ImageSet | None = None
    public: ImageSet | None = None
    inputs: ImageSet | None = None  # to rebuild, where only public images were given

    @classmethod
    def open(
        cls, options: DataOptions, private: StrPath | None, holdout: StrPath | None, public: StrPath | None = None
    ) -> Data:
        def opened(path: StrPath | None, labelled: bool) -> ImageSet | None:
            if path is None:
                return None
            return ImageSet.open(path, labelled=labelled, images=options.images, column=options.label)

        data = cls(opened(private, True), opened(holdout, True), opened(public, False))
        if data.private and data.holdout and (extra := data.holdout.classes.keys() - data.private.classes.keys()):
            raise InputError(
                f"{holdout} has classes that {private} lacks: {some(sorted(extra))}.",
                "--holdout takes other images of the same classes. Images of other people go in --public.",
            )
        return data

    @property
    def truth(self) -> ImageSet | None:
        """The images that say what each class looks like."""
        return self.private or self.holdout

    def with_inputs(self, count: int, seed: int) -> Data:
        """Public images that are to be rebuilt must not be among those that attacks and priors learn from."""
        if self.truth or self.public is None or len(self.public.photos) < 2:
            return self
        photos = self.public.photos
        chosen = np.random.default_rng([seed, 3]).permutation(len(photos))[: min(count, len(photos) // 2)].tolist()
        taken = {photos[index].sha256: photos[index] for index in chosen}
        if not (rest := [photo for photo in photos if photo.sha256 not in taken]):
            return self
        return Data(public=replace(self.public, photos=rest), inputs=replace(self.public, photos=[*taken.values()]))
