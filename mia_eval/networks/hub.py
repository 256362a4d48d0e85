"""Hugging Face folders and hub names, as timm and transformers write them. No code in or named by them runs."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mia_eval.networks.checkpoint import read_checkpoint
from mia_eval.networks.matching import Candidate, candidates
from mia_eval.profile.schema import ModelOptions
from mia_eval.support.errors import InputError, Unavailable, gist, some
from mia_eval.support.files import read_text
from mia_eval.support.host import Host
from mia_eval.support.tensors import Tensors

_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
_FILE_ENDINGS = r"\.(pth?|pt2|ckpt|bin|safetensors|tar|pkl|onnx|h5|keras|zip|jit|ts)"
# Each of these can make a library fetch or import something.
_REACHES_OUT = re.compile(
    r"^_|implementation|auto_map|quantiz|pretrained|checkpoint|path|^backbone$|use_kernels|weights"
)


@dataclass(frozen=True)
class HubModel:
    """`stored` is the preprocessing that its files state."""

    candidates: list[Candidate]
    files: list[Path]
    stored: ModelOptions
    labels: list[str] | None


def hub_name(model: str) -> str | None:
    """The repository that this names, if it cannot be a path. A mistyped path must not be sent to the hub."""
    name = re.sub(r"^(hf://|hf-hub:)", "", model)
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name, re.ASCII):
        return None
    could_be_path = Path(name).parent.exists() or re.search(f"{_FILE_ENDINGS}$", name, re.IGNORECASE)
    return name if name != model or not could_be_path else None


def files_of(repository: str, host: Host) -> Callable[[str], Path | None]:
    def get(name: str) -> Path | None:
        try:
            return host.download_from_hub(repository, licence="see its page on the hub", name=name)
        except Unavailable as error:
            if name == "config.json":
                raise InputError(f"{repository} is no file or folder here. {error.cause}", *error.cure[:1]) from None
            return None

    return get


def open_hub_model(name: str, get: Callable[[str], Path | None], options: ModelOptions, *, trust: bool) -> HubModel:
    """`get` gives the path of one of the model's files, or None if it has no such file."""
    settings = get("config.json")
    index = next(filter(None, map(get, _WEIGHTS)), None) if settings else None
    if settings is None or index is None:
        raise InputError(
            f"{name} has no {'model.safetensors or pytorch_model.bin' if settings else 'config.json'}.",
            "Give a file of weights, or a folder that save_pretrained() wrote.",
        )
    config = _json(settings)
    names = sorted(set(_json(index).get("weight_map", {}).values())) if index.suffix == ".json" else []
    shards = [get(Path(str(one)).name) for one in names] or [index]
    weights: Tensors = {}
    for shard in shards:
        if shard is None or not isinstance(contents := read_checkpoint(shard, trust=trust).contents, dict):
            raise InputError(f"{name} lacks some of its weights ({some(names or [index.name])}).", "Copy it again.")
        weights |= contents
    files = [settings, *filter(None, shards)]
    try:
        numbered = config.get("id2label") or {}
        labels = [str(numbered[key]) for key in sorted(numbered, key=int)] or config.get("label_names")
        if "architecture" in config:
            arguments = _harmless(config.get("model_args") or {})
            arguments |= {key: config[key] for key in ("global_pool",) if config.get(key)}
            arguments.pop("num_classes", None)
            arch = options.arch or f"timm/{config['architecture'].partition('.')[0]}"
            found = candidates(weights, name, options.model_copy(update={"arch": arch}), **arguments)
            return HubModel(found, files, _timm_preprocessing(config.get("pretrained_cfg") or config, name), labels)
        network = _from_transformers(name, config, weights)
        processor = get("preprocessor_config.json")
        stored = _transformers_preprocessing(_json(processor), name) if processor else ModelOptions()
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"The configuration of {name} cannot be used: {error!r:.160}.", "Save it again.") from None
    size = getattr(network.config, "image_size", None) if hasattr(network.config, "patch_size") else None
    return HubModel([Candidate(type(network).__name__, network, size=size)], files, stored, labels)


def _json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(read_text(path)))
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"{path} is not whole JSON ({gist(error)}).", "Copy it again.") from None


def _harmless(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    return {key: _harmless(value) for key, value in config.items() if not _REACHES_OUT.search(key)}


def _from_transformers(name: str, config: dict[str, Any], weights: Tensors) -> Any:
    import transformers  # slow to import

    kind, classifiers = config["model_type"], transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING
    known: Any = transformers.CONFIG_MAPPING
    if kind not in known or known[kind] not in classifiers:
        own_code = " It brings code of its own, which is never run." if "auto_map" in config else ""
        raise InputError(
            f"{name} is a '{kind}' model, which is not among the image classifiers of transformers.{own_code}",
            "Build it yourself, and pass the module to mia_eval.audit().",
        )
    makers: Any = classifiers[known[kind]]
    makers = list(makers) if type(makers) is tuple else [makers]
    maker = max(makers, key=lambda one: one.__name__ in (config.get("architectures") or ()))
    settings = {key: value for key, value in _harmless(config).items() if key not in ("dtype", "torch_dtype")}
    logging = transformers.utils.logging
    logging.disable_progress_bar()
    level = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        network, report = maker.from_pretrained(
            None, config=known[kind](**settings), state_dict=weights, output_loading_info=True, local_files_only=True
        )
    except Exception as error:  # transformers has errors of its own for a configuration that it rejects
        raise InputError(f"{name} does not fit its configuration: {gist(error)}.", "Save it again.") from None
    finally:
        logging.set_verbosity(level)
    if missing := sorted(report["missing_keys"]):
        raise InputError(
            f"{name} lacks weights that {maker.__name__} needs: {some(missing)}.",
            "Give the fine-tuned classifier. For a bare embedder, pass a module that returns the embedding.",
        )
    return network


def _timm_preprocessing(config: dict[str, Any], name: str) -> ModelOptions:
    size = config.get("input_size", [None])[1:] or None
    crop = config.get("crop_pct") if size and size[0] == size[1] and config.get("crop_mode") != "squash" else None
    return ModelOptions.parse(
        {"size": size, "mean": config.get("mean"), "std": config.get("std"), "crop": crop and min(1.0, crop)}, name
    )


def _transformers_preprocessing(config: dict[str, Any], name: str) -> ModelOptions:
    def sides(value: Any) -> list[int] | None:
        if isinstance(value, dict):
            value = value.get("shortest_edge") or [value["height"], value["width"]]
        return [value, value] if isinstance(value, int) else value

    size, crop = sides(config.get("size")), config.get("crop_pct")
    if config.get("do_center_crop") and (kept := sides(config.get("crop_size"))):
        size, crop = kept, min(1.0, kept[0] / (size or kept)[0])
    elif size and size[0] >= 384:  # ConvNeXt's processor stops cropping here
        crop = None
    unit = 1 / 255 / (config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1.0)
    values = {"mean": [0.0], "std": [1.0]}
    if config.get("do_normalize", True):
        values = {key: config.get(f"image_{key}") or [] for key in values}
    scaled = {
        key: [round(one * unit, 9) for one in (row if isinstance(row, list) else [row])] or None
        for key, row in values.items()
    }
    return ModelOptions.parse(
        {
            **scaled,
            "size": size,
            "crop": crop if size and size[0] == size[1] else None,
            "channels": "bgr" if config.get("do_flip_channel_order") else None,
        },
        name,
    )
