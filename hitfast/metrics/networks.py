"""The pretrained networks that scores are measured with. Each takes pixels: [N, H, W, 3] uint8."""

import hashlib
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor, nn

from hitfast.pretrained import import_timm, loading, locate

timm = import_timm()

DINO = "facebook/dinov2-small"
INCEPTION = "timm/inception_v3.tv_in1k"
VGG = "timm/vgg16.tv_in1k"

_DINO_SIDE = 224
_DINO_NAMES = {  # Hugging Face's, and timm's
    "embeddings.cls_token": "cls_token",
    "embeddings.position_embeddings": "pos_embed",
    "embeddings.patch_embeddings.projection": "patch_embed.proj",
    "encoder.layer": "blocks",
    "attention.output.dense": "attn.proj",
    "attention.attention.query": "attn.qkv",
    "layer_scale": "ls",
    "lambda1": "gamma",
    "layernorm": "norm",
}
_VGG_TAPS = (3, 8, 15, 22, 29)  # the last ReLU at each size


class FeatureNetwork(nn.Module):
    """Gives a row of each kind of feature for each image. `digest` tells sets of weights apart."""

    kinds: tuple[str, ...]

    def __init__(self, source: str, weights_file: Path, network: Any) -> None:
        super().__init__()
        self.source, self.network = source, network.eval().requires_grad_(False)
        with weights_file.open("rb") as file:
            self.digest = hashlib.file_digest(file, "sha256").hexdigest()


class Dino(FeatureNetwork):
    """DINOv2 from the files of `facebook/dinov2-*`, run as timm's ViT, which spares users `transformers`."""

    kinds = ("dino", "layout")

    def __init__(self, source: str = DINO) -> None:
        with loading(f"DINOv2 from {source!r}", f"give a copy of {DINO} with --dino FOLDER"):
            config, file = locate(source)
            if config.get("model_type") != "dinov2":
                raise ValueError("no config.json of a DINOv2 model lies beside the weights")
            with torch.device("meta"):
                vit = timm.models.VisionTransformer(
                    _DINO_SIDE,
                    config["patch_size"],
                    num_classes=0,
                    embed_dim=config["hidden_size"],
                    depth=config["num_hidden_layers"],
                    num_heads=config["num_attention_heads"],
                    init_values=1.0,
                )
            _fill(vit, _as_timm(load_file(file), _DINO_SIDE // config["patch_size"]))
        super().__init__(source, file, vit)

    def forward(self, pixels: Tensor) -> dict[str, Tensor]:
        """`dino`, the pooled output, and `layout`: which patches look alike, as every third cosine between two."""
        with torch.autocast("cuda", torch.float16, enabled=pixels.is_cuda):  # the precision it was trained in
            tokens = self.network.forward_features(_standardised(pixels, _DINO_SIDE)).float()
        patches = F.normalize(tokens[:, 1:] - tokens[:, 1:].mean(1, keepdim=True), dim=2)
        return {"dino": tokens[:, 0], "layout": (patches @ patches.mT).flatten(1)[:, ::3]}


class Inception(FeatureNetwork):
    """Inception v3 with weights in torchvision's layout."""

    kinds = ("inception",)

    def __init__(self, source: str = INCEPTION) -> None:
        with loading(f"Inception from {source!r}", "give local weights with --inception PATH, or pass --skip fid"):
            _, file = locate(source)
            with torch.device("meta"):
                inception = timm.create_model("inception_v3", num_classes=0)
            _fill(inception, {k: v for k, v in load_file(file).items() if not k.startswith(("fc.", "AuxLogits."))})
        super().__init__(source, file, inception)

    def forward(self, pixels: Tensor) -> dict[str, Tensor]:
        # ImageNet's statistics, as in StarGAN v2's scores, although timm's config has 0.5 for these weights.
        return {"inception": self.network(_standardised(pixels, 299))}


class Lpips(nn.Module):
    """The perceptual distance of Zhang et al. (CVPR 2018) on VGG-16, with the `lpips` package's channel weights."""

    def __init__(self, source: str = VGG) -> None:
        super().__init__()
        with loading(f"LPIPS on {source!r}", "give local weights with --vgg PATH, or pass --skip diversity"):
            with torch.device("meta"):
                self.layers: Any = timm.create_model("vgg16").get_submodule("features")
            with safe_open(locate(source)[1], "pt") as file:  # nine tenths of it are the classifier
                _fill(self.layers, {name: file.get_tensor(f"features.{name}") for name in self.layers.state_dict()})
            # torch 2.16 reads this old format only as a pickle. It is an installed package's own file, as its code is.
            heads = torch.load(_lpips_folder() / "weights/v0.1/vgg.pth", "cpu", weights_only=False)
        self.source = source
        self.heads = nn.ParameterList(heads[f"lin{i}.model.1.weight"] for i in range(len(_VGG_TAPS)))
        self.requires_grad_(False)

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        """[N], the distance within each pair, at the images' own size."""
        x, distances = _standardised(torch.cat([first, second])), []
        for start, tap, head in zip((-1, *_VGG_TAPS), _VGG_TAPS, self.heads, strict=False):
            x = self.layers[start + 1 : tap + 1](x)
            a, b = F.normalize(x, dim=1).chunk(2)
            distances.append(((a - b).square() * head).sum(1).mean((1, 2)))
        return torch.stack(distances).sum(0)


def _standardised(pixels: Tensor, side: int | None = None) -> Tensor:
    images = pixels.permute(0, 3, 1, 2) / 255
    if side:
        images = F.interpolate(images, side, mode="bicubic", antialias=True).clamp(0, 1)
    mean, std = images.new_tensor([timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD])[..., None, None]
    return (images - mean) / std


def _fill(network: nn.Module, weights: Mapping[str, Tensor]) -> None:
    network.load_state_dict({k: v.float() if v.is_floating_point() else v for k, v in weights.items()}, assign=True)


def _as_timm(weights: Mapping[str, Tensor], grid: int) -> dict[str, Tensor]:
    renamed = {}
    for name, tensor in weights.items():
        if name.endswith("mask_token") or ".key." in name or ".value." in name:
            continue
        if ".query." in name:
            tensor = torch.cat([weights[name.replace("query", part)] for part in ("query", "key", "value")])
        for theirs, ours in _DINO_NAMES.items():
            name = name.replace(theirs, ours)
        renamed[name] = tensor.float()
    renamed["pos_embed"] = timm.layers.resample_abs_pos_embed(renamed["pos_embed"], [grid, grid], antialias=False)
    return renamed


def _lpips_folder() -> Path:
    """Found without importing the package, which would bring in SciPy for nothing."""
    spec = find_spec("lpips")
    if spec is None or not spec.submodule_search_locations:
        raise ModuleNotFoundError("the package lpips is not installed")
    return Path(next(iter(spec.submodule_search_locations)))
