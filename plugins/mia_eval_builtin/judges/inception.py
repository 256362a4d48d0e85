import torch
from pydantic import Field
from torchvision.models import inception_v3

from mia_eval.sdk import InputError, Judge, JudgeContext, JudgePlugin, Weights, existing_file, read_weights

_LICENCE = "Apache-2.0"
_WHAT = "pytorch-fid's Inception weights"


class Inception(JudgePlugin):
    """The Inception network that FID is defined on (Heusel et al. 2017). It compares sets of images, not people."""

    name = "inception"

    weights: str | None = Field(None, description="A local copy of the weights. By default they are downloaded.")
    url: str = Field(
        "https://github.com/mseitzer/pytorch-fid/releases/download/fid_weights/pt_inception-2015-12-05-6726825d.pth",
        pattern="^https?://",
        description="Where they download from.",
    )

    def load(self, context: JudgeContext) -> Judge:
        host = context.host
        path = existing_file(self.weights, _WHAT) if self.weights else host.download(self.url, licence=_LICENCE)
        with torch.random.fork_rng(devices=[]):
            network = fid_network()
        try:
            network.load_state_dict(read_weights(path, _WHAT))
        except RuntimeError, TypeError:
            raise InputError(f"{path} does not hold {_WHAT}.", f"They are published at {self.url}") from None
        network.fc = torch.nn.Identity()
        network.eval().requires_grad_(False).to(host.device)
        return Judge(lambda images: network(2 * images - 1), 299, Weights.of(path, _LICENCE, self.weights or self.url))


def fid_network() -> torch.nn.Module:
    """pytorch-fid's own builder always downloads, so its blocks are put into torchvision's network here."""
    from pytorch_fid import inception as fid

    network = inception_v3(num_classes=1008, aux_logits=False, init_weights=False)
    for name, inputs, pooled in (("5b", 192, 32), ("5c", 256, 64), ("5d", 288, 64)):
        network.add_module(f"Mixed_{name}", fid.FIDInceptionA(inputs, pooled))
    for name, width in (("6b", 128), ("6c", 160), ("6d", 160), ("6e", 192)):
        network.add_module(f"Mixed_{name}", fid.FIDInceptionC(768, width))
    network.Mixed_7b, network.Mixed_7c = fid.FIDInceptionE_1(1280), fid.FIDInceptionE_2(2048)
    return network
