"""Feature networks with random weights, stored as on the hub."""

import json

import torch
from safetensors.torch import save_file


def write_dino(folder, width=16):
    """One layer on 4x4 patches. Its position embeddings are for 6x6, so that they have to be resampled."""
    rng, layer = torch.Generator().manual_seed(0), "encoder.layer.0"
    linear = dict.fromkeys(("query", "key", "value"), (width, width))
    matrices = {f"{layer}.attention.attention.{name}": shape for name, shape in linear.items()} | {
        "embeddings.patch_embeddings.projection": (width, 3, 56, 56),
        f"{layer}.attention.output.dense": (width, width),
        f"{layer}.mlp.fc1": (4 * width, width),
        f"{layer}.mlp.fc2": (width, 4 * width),
    }
    weights = {}
    for name, shape in matrices.items():
        weight = torch.randn(shape, generator=rng)
        weights |= {
            f"{name}.weight": weight / weight[0].norm(),
            f"{name}.bias": torch.rand(shape[0], generator=rng) / 9,
        }
    for name in (f"{layer}.norm1", f"{layer}.norm2", "layernorm"):
        weights |= {f"{name}.weight": torch.ones(width), f"{name}.bias": torch.zeros(width)}
    for name in (f"{layer}.layer_scale1.lambda1", f"{layer}.layer_scale2.lambda1"):
        weights[name] = torch.rand(width, generator=rng)
    for name, shape in {"cls_token": (1, 1), "mask_token": (1,), "position_embeddings": (1, 37)}.items():
        weights[f"embeddings.{name}"] = torch.randn(*shape, width, generator=rng) / 9
    config = {"model_type": "dinov2", "hidden_size": width, "num_hidden_layers": 1, "num_attention_heads": 2}
    folder.mkdir()
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config | {"patch_size": 56, "image_size": 336}))
    return folder


def write_vgg(file):
    """Returns the convolutions, which the file holds without the classifier."""
    from torchvision.models import vgg

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        layers = vgg.make_layers(vgg.cfgs["D"]).requires_grad_(False)
    for weight in layers.parameters():
        weight.copy_((weight * 6**0.5).half())  # keeps the signal's scale through the layers
    save_file({f"features.{name}": weight.half() for name, weight in layers.state_dict().items()}, file)
    return layers
