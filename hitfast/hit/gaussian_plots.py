"""Pictures of the style space: the Gaussians as ellipses, and the divergence between each two."""

import math
import warnings
from collections.abc import Callable

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, LogNorm
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Ellipse, Patch
from matplotlib.patheffects import withStroke
from torch import Tensor

from hitfast import ops
from hitfast.data.tree import CategoryTree
from hitfast.hit.model import HIT
from hitfast.metrics.plots import as_text

_MOST_PANELS = 6
_MOST_IN_A_PANEL = 60
_MOST_IN_A_MATRIX = 100
_UMAP_POINTS = 2000
_COLOURS = [*colormaps["tab10"](range(10)), *colormaps["Dark2"](range(8))]

Projection = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
"""From means and variances [K, D] to centres [K, 2] and covariances [K, 2, 2]."""


def by_pca(mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
    """Onto the plane in which the means spread most, with the variances to break ties. A Gaussian projects exactly."""
    centred = mean - mean.mean(0)
    spread = centred.T @ centred / len(mean) + 1e-3 * variance.mean(0).diag()
    plane = torch.linalg.eigh(spread).eigenvectors.flip(1)
    plane = torch.nn.functional.pad(plane, (0, 1))[:, :2]  # styles of one dimension lie on a line
    return mean @ plane, torch.einsum("di,kd,dj->kij", plane, variance, plane)


def by_umap(mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
    """As in the paper: embed samples of each Gaussian, and fit an ellipse to them."""
    from umap import UMAP

    count, dims = mean.shape
    noise = torch.randn(count, _UMAP_POINTS // count, dims, generator=torch.Generator().manual_seed(0))
    samples = (mean[:, None] + noise * variance[:, None].sqrt()).flatten(0, 1).numpy()
    with warnings.catch_warnings(action="ignore"):  # that a seed rules out threads
        points = torch.from_numpy(UMAP(random_state=0).fit_transform(samples)).view(count, -1, 2)
    return points.mean(1), torch.stack([cloud.T.cov() for cloud in points])


def ellipses_figure(model: HIT, top: int, project: Projection) -> Figure:
    """A panel for `top` and for each of the next few inner nodes, each in a projection of its own."""
    tree = model.tree
    inner = [node for node in _from_the_top(tree, top, len(tree)) if tree.children[node]]
    shown = inner[:_MOST_PANELS]
    columns = min(len(shown), 2)
    rows = math.ceil(len(shown) / columns)
    figure = Figure((max(7 * columns, 9), 5.2 * rows + 0.6), layout="constrained")
    for i, node in enumerate(shown, 1):
        _draw_panel(figure.add_subplot(rows, columns, i), model, node, project)
    method = "UMAP of samples" if project is by_umap else "PCA"
    rest = f"\n{len(inner) - len(shown)} more branches are not shown; choose one with --under." * (shown != inner)
    figure.supxlabel(
        f"Each Gaussian to two standard deviations, by {method} from {model.config.style_dim} dimensions.\n"
        f"Siblings that overlap here can lie apart in the others, and a child may reach out of its parent by a KL of "
        f"{model.config.alpha:g}.{rest}",
        size=10,
    )
    return figure


def _draw_panel(axes: Axes, model: HIT, top: int, project: Projection) -> None:
    tree, nodes = model.tree, _from_the_top(model.tree, top, _MOST_IN_A_PANEL)
    mean, logvar = (moment.detach()[nodes].float().cpu() for moment in model.gaussians.moments())
    children = [node for node in tree.children[top] if node in nodes]
    handles, depth = [Line2D([], [], color="black", linestyle="--", linewidth=2)], len(tree.nodes[top])
    marked: list[np.ndarray] = []
    for node, centre, covariance in zip(nodes, *project(mean, logvar.exp()), strict=True):
        if node == top:
            axes.add_patch(_ellipse(centre, covariance)).set(fill=False, linestyle="--", linewidth=2, zorder=3)
            continue
        number = children.index(tree.index[tree.nodes[node][: depth + 1]])
        colour, patch = _COLOURS[number % len(_COLOURS)], axes.add_patch(_ellipse(centre, covariance))
        if node in children:
            patch.set(facecolor=(colour, 0.1), edgecolor=colour, linewidth=2.2 if len(children) < 6 else 1, zorder=2)
            marked.append(_free_place(patch, marked))
            mark = axes.annotate(str(number + 1), tuple(marked[-1]), ha="center", va="center", weight="bold")
            mark.set(color=colour, path_effects=[withStroke(linewidth=3, foreground="white")], zorder=4)
            handles.append(Line2D([], [], color=colour, linewidth=2))
        else:
            patch.set(fill=False, edgecolor=(colour, 0.45), linewidth=0.6)
    names = [tree.name(top), *(f"{i} {tree.name(child)}" for i, child in enumerate(children, 1))]
    legend = axes.legend(
        handles,
        names,
        loc="upper left",
        bbox_to_anchor=(1, 1),
        ncols=math.ceil(len(names) / 31),
        frameon=False,
        labelspacing=0.2,
        handlelength=1.5,
    )
    for label, name in zip(legend.get_texts(), names, strict=True):
        label.set(**as_text(name, 9))
    left_out = f" ({len(children)} of {len(tree.children[top])})" * (children != tree.children[top])
    axes.title.set(**as_text(tree.path(top) + left_out, 13))
    axes.set(xticks=[], yticks=[])
    axes.set_aspect("equal", "datalim")
    axes.autoscale_view()


def _ellipse(centre: Tensor, covariance: Tensor) -> Ellipse:
    variances, directions = torch.linalg.eigh(covariance)
    width, height = (4 * variances.clamp_min(0).sqrt()).tolist()
    angle = math.degrees(math.atan2(directions[1, 0], directions[0, 0]))
    return Ellipse(tuple(centre.tolist()), width, height, angle=angle)


def _free_place(outline: Patch, taken: list[np.ndarray]) -> np.ndarray:
    """The point of an ellipse that is furthest from the earlier numbers. Centres often coincide."""
    points = outline.get_patch_transform().transform([(math.cos(i), math.sin(i)) for i in range(25)])
    return max(points, key=lambda point: min((math.dist(point, other) for other in taken), default=0))


def divergence_figure(model: HIT, top: int) -> Figure:
    tree, alpha, apart = model.tree, model.config.alpha, model.config.alpha + model.config.margin
    nodes = sorted(_from_the_top(tree, top, _MOST_IN_A_MATRIX), key=tree.nodes.__getitem__)
    with torch.no_grad():
        kl = ops.pairwise_kl(*(moment[nodes] for moment in model.gaussians.moments())).cpu().numpy()
    side = 4.5 + 0.17 * len(nodes)
    figure = Figure((side + 1.5, side), layout="constrained")
    axes = figure.add_subplot()
    scale = LogNorm(max(alpha, 1) / 4, 4 * max(apart, 1), clip=True)
    bands = [(0, "#08519c"), (scale(alpha), "#9ecae1"), (scale(alpha), "#fff7bc")]
    bands += [(scale(apart), "#fee391"), (scale(apart), "#fdae6b"), (1, "#a63603")]
    colours = LinearSegmentedColormap.from_list("bands", [(float(np.ma.filled(at, 0)), c) for at, c in bands], 1024)
    cells = np.where(np.eye(len(nodes)), np.nan, kl.clip(1e-6))
    bar = figure.colorbar(axes.imshow(cells, cmap=colours, norm=scale), shrink=0.6, extend="both")
    bar.set_ticks([max(alpha, 1), max(apart, 1)], labels=[f"{alpha:g}: nested below", f"{apart:g}: apart above"])
    bar.minorticks_off()
    nested = [
        (nodes.index(above), row) for row, node in enumerate(nodes) for above in tree.ancestors(node) if above in nodes
    ]
    columns, rows = np.transpose(nested)
    axes.scatter(columns, rows, s=12, color="white", edgecolors="black", linewidths=0.6)
    names = [tree.name(node) + "/" * bool(tree.children[node]) for node in nodes]
    for axis, rotation in ((axes.xaxis, 90), (axes.yaxis, 0)):
        axis.set_ticks(range(len(nodes)), [as_text(name, 9)["text"] for name in names], rotation=rotation)
        for label, name in zip(axis.get_ticklabels(), names, strict=True):
            label.set(**as_text(name, 9))
    total = len(_from_the_top(tree, top, len(tree)))
    part = f", for the top {len(nodes)} of {total:,} nodes" * (len(nodes) < total)
    axes.set_title(
        f"KL(row ‖ column){part}\nDots mark ancestors, which should be blue; all else should be orange", size=11
    )
    return figure


def _from_the_top(tree: CategoryTree, top: int, most: int) -> list[int]:
    """`top` and whole levels under it, as far as they fit. The first of them is cut if it does not."""
    nodes, level = [top], tree.children[top][: most - 1]
    while level and len(nodes) + len(level) <= most:
        nodes, level = nodes + level, [child for node in level for child in tree.children[node]]
    return nodes
