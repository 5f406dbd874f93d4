"""Filling in the background behind a class's instances, from that class's own photographs."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hitfast import ops
from hitfast.gan.layers import LEAK, Conv, halving_convs
from hitfast.objects.config import ObjectConfig
from hitfast.objects.discriminators import PatchDiscriminator
from hitfast.objects.step import Terms, Tools, adam, logged
from hitfast.objects.windows import Crops, stacked
from hitfast.ops.blocks import depth_to_space
from hitfast.training.devices import placed

_HOLE_SCALES = 1.0, 2.0  # how many times smaller than its instance a practice hole is
_HOLE_SHIFT = 1.0  # of half the side


class Inpainter(nn.Module):
    """Spreads the visible colours into the hole, and adds a U-Net's correction. It has no norm, to keep colours."""

    def __init__(self, width: int) -> None:
        super().__init__()
        widths = [width, 2 * width, 4 * width]
        self.downs = nn.ModuleList(halving_convs([4, *widths]))
        self.middle = nn.ModuleList(Conv(widths[-1], widths[-1]) for _ in range(2))
        self.ups = nn.ModuleList(Conv(a, b, gain=1) for a, b in pairwise(widths[::-1]))
        self.head = Conv(width, 4 * 3, gain=0.05)

    def forward(self, colours: Tensor, unknown: Tensor) -> Tensor:
        """[N, 3, S, S], unchanged where `unknown` is 0."""
        x, skips = stacked(smooth := spread_inwards(colours, unknown), unknown), []
        for down in self.downs:
            skips.append(x := down(x, slope=LEAK))
        for conv in self.middle:
            x = conv(x, slope=LEAK)
        for up, skip in zip(self.ups, skips[-2::-1], strict=True):
            x = ops.upsample_conv2d(x, up.get_parameter("weight").to(x.dtype)) + skip
            x = ops.bias_act(x, up.get_parameter("bias"), activation="leaky_relu")
        return torch.addcmul(smooth, depth_to_space(self.head(x), 2), unknown)


def with_fringe(hidden: Tensor) -> Tensor:
    """Grown by a pixel: resizing, and masks drawn tightly, leave some of an object's colour just outside it."""
    return F.max_pool2d(hidden, 3, 1, 1)


@torch.no_grad()
def spread_inwards(colours: Tensor, unknown: Tensor) -> Tensor:
    """Push-pull interpolation: each unknown pixel takes the mean of the nearest known ones. Grey if none is known."""
    known = 1 - unknown.float()
    levels = [stacked(colours * known, known)]
    while levels[-1].shape[-1] > 1:
        levels.append(F.avg_pool2d(levels[-1], 2, ceil_mode=True))
    filled = levels[-1][:, :3] / levels[-1][:, 3:].clamp_min(1e-8)
    for level in levels[-2::-1]:
        coarse = F.interpolate(filled, level.shape[2:], mode="bilinear")
        filled = torch.addcmul(level[:, :3], coarse, 1 - level[:, 3:])
    return filled.to(colours.dtype, memory_format=torch.channels_last)


def practice_holes(masks: Tensor, rng: torch.Generator | None) -> Tensor:
    """Another crop's mask for each, shrunk and moved."""
    n, _, side, _ = masks.shape
    scale, *shifts = torch.rand(3, n, 1, generator=rng, device=masks.device)
    scale = _HOLE_SCALES[0] + scale * (_HOLE_SCALES[1] - _HOLE_SCALES[0])
    line = torch.linspace(-1, 1, side, device=masks.device)
    across, down = ((line - (2 * shift - 1) * _HOLE_SHIFT) * scale for shift in shifts)
    grid = torch.stack(torch.broadcast_tensors(across[:, None], down[..., None]), 3)
    return (F.grid_sample(masks.roll(1, 0).float(), grid, align_corners=True) > 0.5).to(masks.dtype)


class InpaintingStep:
    """Cuts practice holes, in the shapes of instances, into the background that can be seen, and learns to fill them.

    No photograph shows a whole background, so a critic learns which patches of a completed one were filled in.
    """

    def __init__(self, inpainters: nn.ModuleList, config: ObjectConfig, tools: Tools) -> None:
        self._config, self._rng = config, tools.rng
        critics = (PatchDiscriminator(3, config.inpainter_width, 1, published=False) for _ in inpainters)
        self._critics = placed(nn.ModuleList(critics), tools.rng.device)
        self._fills, self._judges = (list(map(tools.compiler, each)) for each in (inpainters, self._critics))
        self._adam, self._critic_adam = adam(inpainters, config), adam(self._critics, config)
        self.state: dict[str, nn.Module] = {
            "background_critics": self._critics,
            "inpainter_adam": self._adam,
            "background_critic_adam": self._critic_adam,
        }

    def __call__(self, crops: Crops) -> Terms:
        config, classes = self._config, len(self._fills)
        hidden = with_fringe(crops.hidden)
        holes = practice_holes(crops.masks, self._rng) * (1 - hidden)
        runs = zip(self._fills, crops.colours.chunk(classes), (hidden + holes).chunk(classes), strict=True)
        completed = torch.cat([fill(colours, unknown) for fill, colours, unknown in runs])
        error = ((completed - crops.colours) * holes).abs().sum(dtype=torch.float32)
        own = {"image": config.inpainting_weight / 3 * error / holes.sum(dtype=torch.float32).clamp_min(1)}
        critic_terms = {}
        if config.background_weight:
            self._critics.requires_grad_(True)
            realness = self._realness(completed.detach())
            filled = F.avg_pool2d((hidden + holes).float(), holes.shape[-1] // realness.shape[-1])
            critic_terms["background"] = (realness - (1 - filled)).square().mean()
            self._critic_adam.minimise(critic_terms)
            self._critics.requires_grad_(False)
            own["adversarial"] = config.background_weight * ((self._realness(completed) - 1).square() * filled).mean()
        self._adam.minimise(own)
        return logged(inpainter=own, discriminator=critic_terms)

    def _realness(self, images: Tensor) -> Tensor:
        runs = zip(self._judges, images.chunk(len(self._judges)), strict=True)
        return torch.cat([judge(own)[0] for judge, own in runs])
