"""Data and settings small enough to train on in a test."""

import numpy as np
from PIL import Image

from hitfast import HITTrainer

RAGGED = ["bird", "cat/persian", "cat/siamese", "dog/hound/beagle", "dog/hound/basset", "dog/samoyed"]
FAST = {
    "size": 32,
    "batch_size": 4,
    "width": 8,
    "discriminator_width": 4,
    "feature_width": 8,
    "source_share": 0.5,
    "styles_per_source": 2,
    "diversity_weight": 0.3,
    "backbone": "none",
    "gaussian_fit_steps": 5,
    "r1_every": 3,
}
PAPER = {"recipe": "paper", "size": 64, "batch_size": 2, "width": 8, "discriminator_width": 4, "styles_per_source": 2}


def picture(seed=0, size=(40, 40)):
    """Smooth random colours, which survive resizing."""
    coarse = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


def write_tree(folder, leaves=RAGGED, each=2):
    for i, leaf in enumerate(leaves):
        (folder / leaf).mkdir(parents=True)
        for k in range(each):
            picture(i * each + k).save(folder / leaf / f"{k}.png")
    return folder


def dataset(leaves=RAGGED):
    return [(picture(i), leaf) for i, leaf in enumerate(leaves * 2)]


def trainer(out, recipe=FAST, data=None, **settings):
    return HITTrainer(data or dataset(), out, **{"device": "cpu", **recipe, **settings})


def write_backbone(folder, architecture="test_resnet"):
    """A timm ResNet with random weights and batch-norm statistics, stored as on the hub."""
    import timm
    import torch
    from safetensors.torch import save_file

    torch.manual_seed(0)
    resnet = timm.create_model(architecture)
    for module in resnet.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            for tensor in (module.weight.data, module.bias.data, module.running_mean, module.running_var):
                tensor.uniform_(0.5, 1.0)
    folder.mkdir()
    save_file(resnet.state_dict(), folder / "model.safetensors")
    (folder / "config.json").write_text(f'{{"architecture": "{architecture}"}}')
    return resnet.eval()
