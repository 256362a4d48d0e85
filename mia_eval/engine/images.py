"""The three sets of images that an audit may be given."""

from dataclasses import dataclass

from mia_eval.data.sets import ImageSet
from mia_eval.profile.schema import DataOptions
from mia_eval.support.errors import InputError, some
from mia_eval.support.files import StrPath


@dataclass(frozen=True)
class Data:
    private: ImageSet | None = None
    holdout: ImageSet | None = None
    public: ImageSet | None = None

    @classmethod
    def open(
        cls, options: DataOptions, private: StrPath | None, holdout: StrPath | None, public: StrPath | None = None
    ) -> "Data":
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
