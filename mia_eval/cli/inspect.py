import mia_eval
from mia_eval.cli import arguments
from mia_eval.profile.loading import DEFAULT_PROFILE
from mia_eval.support.console import say


def inspect(
    model: arguments.Model,
    private: arguments.Private = None,
    holdout: arguments.Holdout = None,
    profile: arguments.Profile = DEFAULT_PROFILE,
    overrides: arguments.Set = None,
    device: arguments.Device = None,
    trust_model: arguments.Trust = False,
    offline: arguments.Offline = False,
    json: arguments.Json = False,
) -> None:
    """Show what is detected: architecture, preprocessing, accuracy and split points."""
    info = mia_eval.inspect(
        model,
        profile=profile,
        private=private,
        holdout=holdout,
        set=overrides or (),
        device=device,
        trust_model=trust_model,
        offline=offline,
    )
    if json:
        say(info.model_dump_json(indent=1))
        return
    for key, value in info.model_dump(exclude_none=True).items():
        parts = value if isinstance(value, tuple | list) else [value]
        between = {"size": "×", "alternatives": "; "}.get(key, ", ")
        if text := between.join(f"{part:.4g}" if isinstance(part, float) else str(part) for part in parts):
            say(f"{key.replace('_', ' '):14}{text}")
