from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import dlib
import numpy as np
import pytest
import torch
from skimage import data, metrics
from torchvision.models import vgg16

from mia_eval import InputError
from mia_eval.measure import similarity
from mia_eval.sdk import Host, ImageSet, Unavailable, load_photos, package_folder, read_weights
from mia_eval_builtin import DINOv2, Dlib, FaceNet, Inception
from mia_eval_builtin.judges.inception import fid_network
from tests.helpers import CPU, random_images

CONTEXT = SimpleNamespace(host=Host(CPU))


@contextmanager
def needing_the_hub():
    try:
        yield
    except Unavailable as error:
        pytest.skip(error.cause)


def test_the_pytorch_port_agrees_with_dlib(orl):
    images = load_photos(ImageSet.open(orl.test, labelled=True).photos[:2], 150)
    images[1, 0] //= 2  # not grey, so that the order of the channels matters
    weights = package_folder("face_recognition_models") / "models" / "dlib_face_recognition_resnet_model_v1.dat"
    original = dlib.face_recognition_model_v1(str(weights))
    expected = [list(original.compute_face_descriptor(image.permute(1, 2, 0).contiguous().numpy())) for image in images]
    torch.testing.assert_close(Dlib().load(CONTEXT).embed(images / 255), torch.tensor(expected), atol=1e-5, rtol=0)


def test_dinov2_agrees_with_its_published_implementation():
    """The values are the normalised `pooler_output` of transformers' Dinov2Model for the same image."""
    with needing_the_hub():
        judge = DINOv2().load(CONTEXT)
    embedding = judge.embed(load_photos(ImageSet.samples().photos[:1], 224) / 255)
    assert embedding[0, :5].tolist() == pytest.approx([-0.04257, 0.0125, 0.09336, -0.03914, 0.04997], abs=1e-4)


def test_facenet_downloads_its_weights_and_uses_them(server):
    from facenet_pytorch import InceptionResnetV1

    original, images = InceptionResnetV1(classify=True, num_classes=3).eval(), random_images(2, 160)
    torch.save(original.state_dict(), server.folder / "facenet.pt")
    original.classify = False
    for plugin in (FaceNet(url=f"{server.url}/facenet.pt"), FaceNet(weights=server.folder / "facenet.pt")):
        torch.testing.assert_close(plugin.load(CONTEXT).embed(images), original(2 * images - 1))


def test_inception_agrees_with_pytorch_fid(tmp_path, monkeypatch):
    from pytorch_fid import inception

    weights, images = fid_network().state_dict(), random_images(1, 299)
    torch.save(weights, tmp_path / "inception.pth")
    monkeypatch.setattr(inception, "load_state_dict_from_url", lambda *_, **__: weights)
    expected = inception.InceptionV3().eval()(images)[0].flatten(1)
    torch.testing.assert_close(
        Inception(weights=tmp_path / "inception.pth").load(CONTEXT).embed(images), expected, atol=0, rtol=1e-4
    )


@pytest.mark.parametrize("judge", [Dlib, FaceNet, DINOv2, Inception])
def test_other_weights_are_refused(tmp_path, judge):
    torch.save({"weight": torch.ones(3)}, tmp_path / "other.pt")
    with pytest.raises(InputError, match=r"other\.pt"):
        judge(weights=tmp_path / "other.pt").load(CONTEXT)


def test_ssim_and_psnr_agree_with_scikit_image_on_saved_pictures():
    truth = data.astronaut()[:64, 200:264]
    noisy = (truth + np.random.default_rng(0).normal(0, 20, truth.shape)).clip(0, 255).astype(np.uint8)
    pair = [torch.tensor(one).permute(2, 0, 1)[None] / 255 for one in (noisy, truth)]
    wang = {"channel_axis": 2, "gaussian_weights": True, "sigma": 1.5, "use_sample_covariance": False}
    assert similarity.ssim(*pair) == pytest.approx(metrics.structural_similarity(noisy, truth, **wang), abs=1e-5)
    assert similarity.psnr(*pair) == pytest.approx(metrics.peak_signal_noise_ratio(truth, noisy), abs=1e-4)


def test_pixel_measures_on_flat_images():
    first, second = torch.full((1, 3, 16, 16), 0.5), torch.full((1, 3, 16, 16), 0.6)
    assert similarity.mse(first, second) == pytest.approx(0.01, rel=1e-4)
    assert similarity.psnr(first, second) == pytest.approx(20, rel=1e-4)
    assert similarity.ssim(first, second) == pytest.approx((2 * 0.3 + 1e-4) / (0.25 + 0.36 + 1e-4), rel=1e-3)
    assert np.isfinite(similarity.psnr(first, first)).all()


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_lpips_agrees_with_its_package_on_the_real_weights(monkeypatch):
    import lpips

    with needing_the_hub():
        distance, _ = similarity.load_lpips(CONTEXT.host)
    stored = read_weights(CONTEXT.host.download_from_hub("timm/vgg16.tv_in1k", licence=""), "")
    with torch.device("meta"):
        backbone = vgg16()
    backbone.load_state_dict(stored, strict=False, assign=True)
    monkeypatch.setattr(lpips.pretrained_networks.tv, "vgg16", lambda **_: backbone)
    monkeypatch.setattr(torch, "load", partial(torch.load, weights_only=False))  # for the package's own old file
    first, second = (load_photos(ImageSet.samples().photos[:4], 64) / 255).chunk(2)
    expected = lpips.LPIPS(net="vgg", verbose=False)(2 * first - 1, 2 * second - 1).flatten().tolist()
    assert distance(first, second) == pytest.approx(expected, abs=1e-4)
    assert 0.5 < min(expected) < 1
