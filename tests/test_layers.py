"""Imports run one way, as docs/architecture.md lists them."""

import ast
from pathlib import Path

import hitfast

LAYERS = [["cli"], ["bench"], ["hit", "objects"], ["gan"], ["metrics"], ["training"], ["data", "nn"], ["ops"]]
DEPTH = {package: depth for depth, packages in enumerate(LAYERS) for package in packages}
ROOT = Path(hitfast.__file__).parent


def imported_packages(file):
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            paths = ((prefix + alias.name).split(".") for alias in node.names)
            yield from (path[1] for path in paths if path[0] == "hitfast" and len(path) > 1 and path[1] in DEPTH)


def test_a_package_imports_only_from_the_layers_below_it():
    assert {folder.parent.name for folder in ROOT.glob("*/__init__.py")} == DEPTH.keys()
    upwards = [
        f"{file.relative_to(ROOT)} imports {other}"
        for package, depth in DEPTH.items()
        for file in (ROOT / package).rglob("*.py")
        for other in imported_packages(file)
        if other != package and DEPTH[other] <= depth
    ]
    assert not upwards
