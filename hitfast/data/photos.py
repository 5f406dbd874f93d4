"""A labelled set of photographs, decoded once and kept on the training device."""

from dataclasses import dataclass

import torch
from torch import Tensor

from hitfast.data.catalog import Data, read_catalog
from hitfast.data.datasets import spread
from hitfast.data.decoder import read_squares
from hitfast.data.images import from_pixels
from hitfast.data.tree import CategoryTree

_PREVIEWS = 6


@dataclass(frozen=True)
class Photos:
    tree: CategoryTree
    pixels: Tensor
    """[N, size, size, 3] uint8."""
    leaves: Tensor
    """[N], each image's node in the tree."""
    previews: Tensor
    """A few images for sample sheets, like `pixels`; held-out ones if the data has any."""


class Sampler:
    """Random, randomly mirrored batches, drawn on the device so that a CUDA graph can hold the draw."""

    def __init__(self, photos: Photos, balanced: bool, device: torch.device) -> None:
        self.pixels, self.leaves = photos.pixels.to(device), photos.leaves.to(device)
        counts = photos.leaves.bincount()[photos.leaves].double()
        bounds = (1 / counts if balanced else torch.ones_like(counts)).cumsum(0)
        # float32 draws are too coarse to tell the images of a large set apart evenly; integers work on every device.
        self.resolution = 2**48
        self.bounds = (bounds[:-1] / bounds[-1] * self.resolution).long().to(device)

    def draw(self, count: int, rng: torch.Generator) -> tuple[Tensor, Tensor]:
        """Images [count, 3, size, size] in [-1, 1], and their leaves."""
        device = self.pixels.device
        draws = torch.randint(self.resolution, (count,), generator=rng, device=device)
        chosen = torch.searchsorted(self.bounds, draws, right=True)
        mirror = torch.rand(count, 1, 1, 1, generator=rng, device=device) < 0.5
        pixels = self.pixels[chosen]
        return from_pixels(torch.where(mirror, pixels.flip(2), pixels)), self.leaves[chosen]


def load_photos(data: Data, size: int, device: torch.device) -> Photos:
    catalog = read_catalog(data, size=size)
    shown = catalog.held_out or catalog.train
    previews, _ = read_squares([shown[i] for i in spread(len(shown), _PREVIEWS)], size)
    return Photos(catalog.tree, *read_squares(catalog.train, size, device), previews)
