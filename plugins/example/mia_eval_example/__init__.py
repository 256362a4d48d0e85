"""One mia-eval plugin of each kind."""

from mia_eval.sdk import Plugin, hookimpl
from mia_eval_example.attacks import Ascent, Nearest
from mia_eval_example.others import Jitter, Mosaic, Rounding, Thumbnail


@hookimpl
def mia_eval_plugins() -> list[type[Plugin]]:
    return [Ascent, Nearest, Mosaic, Jitter, Rounding, Thumbnail]
