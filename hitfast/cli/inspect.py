import json
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from rich.cells import cell_len
from typer import Argument, Option

from hitfast.cli.mask_options import Classes, MaskValues
from hitfast.cli.options import HeldOut
from hitfast.errors import InputError, listed, printable

if TYPE_CHECKING:
    from hitfast.data.catalog import Catalog, Example
    from hitfast.data.files import Findings


def inspect(
    data: Annotated[Path, Argument(help="A folder of categories, a manifest, or images with masks.")],
    held_out: HeldOut = None,
    classes: Classes = None,
    mask_values: MaskValues = None,
    overlays: Annotated[Path | None, Option(help="A new PNG file, to draw some masks over their images.")] = None,
    no_masks: Annotated[bool, Option("--no-masks", help="Show masked data as `hitfast train` would see it.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print the report as JSON.")] = False,
) -> None:
    """Check every image and mask, and print what training would see, with its counts and every problem."""
    from hitfast.data.catalog import HELD_OUT_SHARE
    from hitfast.data.files import Findings
    from hitfast.data.masked import has_masks
    from hitfast.training.config import Config

    share, findings = Config(held_out=HELD_OUT_SHARE if held_out is None else held_out).held_out, Findings()
    try:
        if classes or mask_values or overlays or (not no_masks and has_masks(data.expanduser())):
            from hitfast.cli.inspect_masks import inspect_masks  # imports torch

            report, lines = inspect_masks(data, classes or [], share, mask_values, overlays, findings)
        else:
            report, lines = _inspect_tree(data, share, findings)
    except InputError as error:
        if as_json:
            _print_json({"error": str(error)}, findings)
        else:
            _print_findings(findings)
        raise
    if as_json:
        _print_json({"error": None, **report}, findings)
        return
    print(*lines, sep="\n")
    _print_findings(findings)
    if not findings.problems:
        print("No problems.")


def _inspect_tree(data: Path, share: float, findings: "Findings") -> tuple[dict[str, Any], list[str]]:
    """The report's fields, and its lines."""
    from hitfast.data.catalog import read_catalog
    from hitfast.data.groups import FEW_IMAGES

    catalog = read_catalog(data, share, findings=findings)
    tree, train, unseen = catalog.tree, _counts(catalog, catalog.train), _counts(catalog, catalog.held_out)
    findings.problems += [
        f"Few images: {tree.path(leaf)!r} has {train[leaf]}, which training will repeat and may learn by heart"
        for leaf in tree.leaves
        if train[leaf] < FEW_IMAGES
    ]
    nodes = [
        {"path": tree.address(node), "leaf": not tree.children[node], "train": train[node], "held_out": unseen[node]}
        for node, _ in tree.outline()
    ]
    width = max(cell_len(line) for _, line in tree.outline())
    lines = [f"{'':{width}}  {'train':>9}  {'held out':>9}"]
    for node, line in tree.outline():
        lines.append(f"{line}{' ' * (width - cell_len(line))}  {train[node]:>9,}  {unseen[node]:>9,}")
    split = "the data's own" if catalog.split_is_given else f"about {share:.0%}, chosen by file name"
    lines.append(f"\n{len(tree.leaves):,} categories. Held out: {split if catalog.held_out else 'none'}.")
    return {"split": "given" if catalog.split_is_given else "made", "nodes": nodes}, lines


def _counts(catalog: "Catalog", examples: list["Example"]) -> Counter[int]:
    """By node, the images at or under it. One that stands under several of its leaves counts once."""
    lines = {leaf: [*catalog.tree.ancestors(leaf), leaf] for leaf in catalog.tree.leaves}
    return Counter(node for _, node in {(source, node) for source, leaf in examples for node in lines[leaf]})


def _print_findings(findings: "Findings") -> None:
    if others := findings.other_files:
        print(printable(f"Passed over, for lack of an image extension: {listed(others, 5)}"))
    for problem in findings.problems:
        print(printable(problem))


def _print_json(report: dict[str, Any], findings: "Findings") -> None:
    print(json.dumps({**report, "problems": findings.problems, "other_files": findings.other_files}, indent=2))
