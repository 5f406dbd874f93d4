"""The trained model: what `hitfast.load` and `HITTrainer.fit` return."""

import dataclasses
import os
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from hitfast.data.images import ImageLike, ValueRange, decode, from_pixels, square, to_images, to_pixels
from hitfast.data.tree import CategoryTree
from hitfast.errors import InputError
from hitfast.hit import interpolation
from hitfast.hit.config import HITConfig
from hitfast.hit.generators import Generator
from hitfast.hit.likeness import closest_style
from hitfast.hit.recogniser import Recogniser
from hitfast.hit.styles import is_style_file, load_styles, save_styles
from hitfast.nn import NestedGaussians
from hitfast.training import storage
from hitfast.training.devices import choose_device, choose_dtype, placed
from hitfast.training.model_files import StoredModel, read_model
from hitfast.training.replay import Replays

if TYPE_CHECKING:
    from hitfast.data.catalog import Data
    from hitfast.metrics.report import Report

MAX_NATIVE_PIXELS = 4096 * 4096
_RECOGNISER = "recogniser"
_MAX_ASPECT = 32  # a longer strip is squeezed to this for the network, which bounds its memory
_PIXELS_A_PASS = 2**20
_MOST_REPLAYED_VALUES = 3 * 2**20  # bounds the memory that a graph keeps


class HIT(nn.Module):
    """Translates images into any node of `tree`."""

    def __init__(self, config: HITConfig, tree: CategoryTree) -> None:
        super().__init__()
        self.config, self.tree = config, tree
        self.generator = Generator(config)
        self.gaussians = NestedGaussians(len(tree), config.style_dim)
        self.recogniser: Recogniser | None = None  # not a module: it has no part in training
        self.origin: Path | None = None  # the file, beside which a run may say what the model was trained on
        self._replays = Replays()

    def forward(self, images: Tensor, styles: Tensor) -> Tensor:
        """[N, 3, H, W] in [-1, 1] to the same shape, dtype and device, in styles [N, D], or one style [1, D]."""
        self._check_batch(images)
        self._check_styles(styles)
        if len(styles) not in (1, len(images)):
            expected = [len(images), self.config.style_dim]
            raise InputError(f"{len(images)} images take styles of shape {expected}, not {list(styles.shape)}")
        if len(images) == 0:
            return images.clone()
        if not torch.compiler.is_compiling() and images.numel() <= _MOST_REPLAYED_VALUES:
            return self._replays(self.generator, self._translate_batch, images, styles)
        return self._translate_batch(images, styles)

    def sample_style(self, to: str, n: int = 1, seed: int | None = None) -> Tensor:
        """[n, D] styles of the node `to`. A seed gives the same styles on every device."""
        node = self.tree.find(to)
        rng = None if seed is None else torch.Generator().manual_seed(_checked_seed(seed))
        # A model trained on leaves alone knows an inner node only as the choice among its leaves.
        choices = torch.tensor(self.tree.leaves_under(node) if self.config.targets == "leaves" else [node])
        nodes = choices[torch.randint(len(choices), (n,), generator=rng)]
        noise = torch.randn(n, self.config.style_dim, generator=rng)
        with torch.no_grad():
            return self.gaussians.styles(nodes.to(self.device), noise.to(self.gaussians.mean))

    def style_of(self, image: ImageLike, value_range: ValueRange | None = None) -> Tensor:
        """The [1, D] style of a reference image, seen as training would see it."""
        return self.styles_of(from_pixels(square(image, self.config.size, value_range)[None]))

    @torch.no_grad()
    def styles_of(self, images: Tensor) -> Tensor:
        """[N, D] for references [N, 3, H, W] in [-1, 1]: in each one's leaf, the style nearest to its colours."""
        self._check_batch(images)
        if self.recogniser is None and self.config.recipe == "paper":
            return self.generator.style(self._for_network(images))
        images, (means, logvars), styles = images.to(self.device), self.gaussians.moments(), []
        leaves = self.recogniser(images).tolist() if self.recogniser else map(self._best_drawn_leaf, images.split(1))
        for image, leaf in zip(images.split(1), leaves, strict=True):
            render = partial(self._restyle, self._content(image), originals=image)
            styles.append(closest_style(render, image, means[leaf], (logvars[leaf] / 2).exp()))
        return torch.stack(styles)

    def translate(
        self,
        image: ImageLike,
        to: str | None = None,
        *,
        like: ImageLike | None = None,
        n: int = 1,
        seed: int | None = None,
        native: bool = False,
        value_range: ValueRange | None = None,
    ) -> list[Image.Image]:
        """Translate one image into `n` pictures of its own size.

        Args:
            image: a path, PIL image, array or tensor.
            to: a node's name or path, such as "dog" or "dog/samoyed". Give either this or `like`.
            like: a reference image, whose style the one result takes, or a .json file of styles, for a result each.
            seed: makes the styles drawn from `to` repeatable.
            native: run at the image's own resolution, not at the scale the model was trained at.
            value_range: the values of black and white in arrays and tensors. Without it, floats are read as 0 to 1,
                or as -1 to 1 if the image has negative values.
        """
        styles = self.choose_styles(to, like, n, seed, value_range)
        return list(self.render(image, styles, native=native, value_range=value_range))

    def choose_styles(
        self, to: str | None, like: ImageLike | None, n: int, seed: int | None, value_range: ValueRange | None = None
    ) -> Tensor:
        """The styles that `translate` uses for these arguments."""
        if n < 1:
            raise InputError(f"n must be at least 1, not {n}")
        if to is not None and like is None:
            return self.sample_style(to, n, seed)
        if like is None or to is not None:
            raise InputError("give either a target (to) or a reference image (like)")
        if n > 1:
            raise InputError("a reference image gives one result, and saved styles one each; for n, give a target (to)")
        return load_styles(self, like) if is_style_file(like) else self.style_of(like, value_range)

    @torch.no_grad()
    def render(
        self, image: ImageLike, styles: Tensor, *, native: bool = False, value_range: ValueRange | None = None
    ) -> Iterator[Image.Image]:
        """Yield `image` in each of `styles`, at its own size, in memory that does not grow with their number."""
        self._check_styles(styles)
        decoded = decode(image, at_least=None if native else self.config.size, value_range=value_range)
        picture, full_size, _ = decoded
        if not native:
            picture = decoded.resized(self._working_size(*full_size))
        elif picture.width * picture.height > MAX_NATIVE_PIXELS:
            raise InputError(
                f"{picture.width}x{picture.height} is over the limit of {MAX_NATIVE_PIXELS / 1e6:.1f} megapixels "
                "for native translation; leave out native"
            )
        for results in self._in_styles(from_pixels(to_pixels(picture)[None].to(self.device)), styles):
            for result in to_images(results):
                yield result.resize(full_size, Image.Resampling.BICUBIC)

    def interpolate(
        self,
        image: ImageLike,
        stops: Sequence[ImageLike],
        steps: int = 8,
        *,
        seed: int | None = None,
        loop: bool = False,
    ) -> Iterator[Image.Image]:
        """Yield `image` on its way through `stops`: categories, reference images, style tensors or saved styles."""
        return self.render(image, interpolation.route(self, image, stops, steps, seed, loop).styles)

    def save_styles(self, styles: Tensor, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write [N, D] styles as JSON, which `load_styles` and `like` read."""
        save_styles(self, styles, path, overwrite)

    def load_styles(self, path: str | os.PathLike[str]) -> Tensor:
        return load_styles(self, path)

    def evaluate(self, data: "Data", **options: Any) -> "Report":
        """Score translations of `data`'s held-out photographs. The options are those of `hitfast.Evaluator`."""
        from hitfast.hit.evaluation import Evaluator  # timm takes seconds to import

        return Evaluator(self, data, **options)(self, progress=True)

    def export(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> float:
        """Write `.onnx`, or `.pt2` for `torch.export`. Returns the result's largest difference from this model."""
        from hitfast.hit.export import write_export

        return write_export(self, path, overwrite=overwrite)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the one file that `hitfast.load` needs."""
        header = {"model": "hit", "settings": dataclasses.asdict(self.config), "leaves": self.tree.leaf_paths}
        tensors = self.state_dict()
        if self.recogniser:
            header[_RECOGNISER] = self.recogniser.facts
            tensors |= {f"{_RECOGNISER}.{name}": tensor for name, tensor in self.recogniser.tensors.items()}
        storage.write_tensors(Path(path).expanduser(), "model", header, tensors)

    @property
    def device(self) -> torch.device:
        return self.gaussians.mean.device

    def _translate_batch(self, images: Tensor, styles: Tensor) -> Tensor:
        return self._restyle(self._content(images), styles.expand(images.shape[0], -1), images).to(images)

    def _in_styles(self, image: Tensor, styles: Tensor) -> Iterator[Tensor]:
        """[1, 3, H, W] in each style, in batches of bounded memory."""
        content = self._content(image)
        for some in styles.split(max(1, _PIXELS_A_PASS // image[0, 0].numel())):
            yield self._restyle(content, some, image)

    def _best_drawn_leaf(self, image: Tensor) -> int:
        """The leaf whose mean style changes the image least. That names it far more often than the style encoder."""
        drawn = self._in_styles(image, self.gaussians.mean[self.tree.leaves])
        return self.tree.leaves[int(torch.cat([(some - image).square().mean((1, 2, 3)) for some in drawn]).argmin())]

    def _working_size(self, width: int, height: int) -> tuple[int, int]:
        """The short side at the training size, the long one at the nearest multiple of the generator's stride."""
        size, stride, short = self.config.size, self.generator.stride, min(width, height)
        width, height = (round(size * min(side / short, _MAX_ASPECT) / stride) * stride for side in (width, height))
        return width, height

    def _for_network(self, images: Tensor) -> Tensor:
        dtype = self.gaussians.mean.dtype
        if dtype == torch.float32:
            dtype = choose_dtype(self.config.precision, self.device)
        return images.to(self.device, dtype, memory_format=torch.channels_last)

    def _content(self, images: Tensor) -> Tensor:
        """Any size works: the edges are extended to a multiple of the stride, and to what padding and norms need."""
        stride, x = self.generator.stride, self._for_network(images)
        down, across = (max(-side % stride, 2 * stride - side) for side in x.shape[2:])
        return self.generator.content(F.pad(x, (0, across, 0, down), "replicate") if down or across else x)

    def _restyle(self, content: Tensor, styles: Tensor, originals: Tensor) -> Tensor:
        height, width = originals.shape[2:]
        return self.generator.decoder(content, styles.to(self.gaussians.mean))[..., :height, :width]

    def _check_styles(self, styles: Tensor) -> None:
        if not isinstance(styles, Tensor) or styles.ndim != 2 or styles.shape[1] != self.config.style_dim:
            given = list(styles.shape) if isinstance(styles, Tensor) else type(styles).__name__
            raise InputError(f"styles are a tensor [N, {self.config.style_dim}], as from sample_style, not {given}")

    @staticmethod
    def _check_batch(images: Tensor) -> None:
        if not isinstance(images, Tensor):
            raise InputError(f"the model takes a tensor, not {type(images).__name__}; model.translate takes any image")
        if images.ndim != 4 or images.shape[1] != 3 or 0 in images.shape[2:] or not images.is_floating_point():
            raise InputError(
                f"the model takes floats of shape [N, 3, H, W] in [-1, 1], not {images.dtype} {list(images.shape)}"
            )


def _checked_seed(seed: int) -> int:
    if not 0 <= seed < 2**63:
        raise InputError(f"seed must be from 0 to {2**63 - 1}, not {seed}")
    return seed


def load(path: str | os.PathLike[str], device: str | torch.device | None = None) -> HIT:
    """`hitfast.load`, for what works only with HIT."""
    return restored(read_model(path), device)


def restored(stored: StoredModel, device: str | torch.device | None) -> HIT:
    file, header, tensors = stored
    if header["model"] != "hit":
        raise InputError(f"{file} holds a model of {header['model']}, and this command takes one from `hitfast train`")
    with torch.random.fork_rng(devices=[]):
        model = HIT(HITConfig().updated(header["settings"]), CategoryTree(header["leaves"]))
    if _RECOGNISER in header:
        names = [name for name in tensors if name.startswith(_RECOGNISER)]
        model.recogniser = Recogniser(
            header[_RECOGNISER], {name.partition(".")[2]: tensors.pop(name) for name in names}
        )
    storage.restore(model, tensors, file)
    model.origin = file.absolute()
    return placed(model, choose_device(device)).eval()
