import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torchvision.models import inception_v3
from torchvision.transforms.functional import normalize

from hitfast import InputError
from hitfast.data.images import square
from hitfast.metrics.networks import Dino, Inception, Lpips
from tests import tiny, tiny_networks

PIXELS = torch.stack([square(tiny.picture(seed), 32) for seed in range(4)])


def prepared(pixels, side):
    resized = F.interpolate(pixels.permute(0, 3, 1, 2) / 255, side, mode="bicubic", antialias=True).clamp(0, 1)
    return normalize(resized, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])


@torch.no_grad()
def test_dino_is_that_of_transformers(tmp_path):
    transformers = pytest.importorskip("transformers")
    folder = tiny_networks.write_dino(tmp_path / "dino")
    theirs = transformers.Dinov2Model.from_pretrained(folder)(prepared(PIXELS, 224))
    ours = Dino(str(folder))(PIXELS)
    torch.testing.assert_close(ours["dino"], theirs.pooler_output)
    patches = theirs.last_hidden_state[0, 1:] - theirs.last_hidden_state[0, 1:].mean(0)
    torch.testing.assert_close(ours["layout"][0], F.cosine_similarity(patches[:, None], patches, 2).flatten()[::3])


@torch.no_grad()
def test_inception_is_that_of_torchvision(tmp_path):
    theirs, batch = inception_v3(init_weights=False, aux_logits=False).eval(), prepared(PIXELS[:1], 299)
    for weight in theirs.parameters():
        weight.mul_(6**0.5 if weight.ndim == 4 else 1)  # keeps the signal's scale through the layers
    save_file(theirs.state_dict(), tmp_path / "weights.safetensors")
    theirs.fc = torch.nn.Identity()
    torch.testing.assert_close(Inception(str(tmp_path / "weights.safetensors"))(PIXELS[:1])["inception"], theirs(batch))


@torch.no_grad()
def test_lpips_is_that_of_the_package(tmp_path, monkeypatch):
    lpips = pytest.importorskip("lpips")
    vgg = torch.nn.ModuleDict({"features": tiny_networks.write_vgg(tmp_path / "vgg.safetensors")})
    monkeypatch.setattr("torchvision.models.vgg16", lambda pretrained: vgg)
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")  # or the package cannot read its own file on torch 2.16
    theirs = lpips.LPIPS(net="vgg", verbose=False)(*(PIXELS.permute(0, 3, 1, 2) / 127.5 - 1).chunk(2)).flatten()
    assert theirs.min() > 0.01
    torch.testing.assert_close(Lpips(str(tmp_path / "vgg.safetensors"))(*PIXELS.chunk(2)), theirs)


@pytest.mark.parametrize(("network", "option"), [(Dino, "--dino"), (Inception, "--inception"), (Lpips, "--vgg")])
def test_unusable_weights_are_one_line_with_the_way_out(tmp_path, network, option):
    save_file({"other": torch.zeros(1)}, tmp_path / "other.safetensors")
    for source in ("missing", "other.safetensors"):
        with pytest.raises(InputError, match=f"^cannot load .*{option} .*$"):
            network(str(tmp_path / source))
