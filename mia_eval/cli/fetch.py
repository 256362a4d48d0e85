from typing import Annotated

from typer import Argument

import mia_eval
from mia_eval.cli import arguments
from mia_eval.profile.loading import DEFAULT_PROFILE
from mia_eval.support.console import say
from mia_eval.support.errors import InputError


def fetch(
    model: Annotated[str | None, Argument(metavar="[MODEL]", help="A model on the Hugging Face hub.")] = None,
    profile: arguments.Profile = DEFAULT_PROFILE,
    overrides: arguments.Set = None,
    trust_model: arguments.Trust = False,
) -> None:
    """Download a profile's weights ahead, for a machine with no network."""
    from huggingface_hub.constants import HF_HUB_CACHE

    from mia_eval.support.host import cache_folder

    found = mia_eval.fetch(profile, model=model, set=overrides or (), trust_model=trust_model)
    for role, weights in found.ready.items():
        say(f"Ready: {role} ({weights.source})")
    say(f"To audit with --offline elsewhere, copy {cache_folder()} (MIA_EVAL_CACHE) and {HF_HUB_CACHE} (HF_HUB_CACHE).")
    if found.failed:
        raise InputError(" ".join(found.failed), "Try again with a network, or give local files in the profile.")
