"""Write the index of torchvision's and timm's classifiers. Run it when either adds models: python -m tools.catalogue"""

import timm
import torch
from torchvision import models

from mia_eval.networks.catalogue import COMPUTED, INDEX, TRANSFORMED, build, last_layer, signature, top


def row(arch: str) -> tuple[str, ...]:
    try:
        with torch.device("meta"):
            network = build(arch, 2)
    except RuntimeError, NotImplementedError:  # some compute their widths with tensors
        network = build(arch, 2)
    weights = {name: tensor for name, tensor in network.state_dict().items() if not COMPUTED.search(name)}
    named = getattr(network, "pretrained_cfg", {}).get("classifier")
    heads = {top(name) for name in (named if isinstance(named, tuple | list) else [last_layer(network)])}
    parts = sorted(set(map(top, weights)) - heads)
    return *map(str, signature(weights, parts)), " ".join(parts)


def main() -> None:
    archs = [*models.list_models(module=models), *(name + TRANSFORMED for name in ("inception_v3", "googlenet"))]
    rows: dict[tuple[str, ...], list[str]] = {}
    for arch in [*archs, *(f"timm/{name}" for name in timm.list_models())]:
        rows.setdefault(row(arch), []).append(arch)
    INDEX.write_text("".join("\t".join([" ".join(names), *key]) + "\n" for key, names in rows.items()))


if __name__ == "__main__":
    main()
