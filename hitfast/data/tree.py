"""The category tree."""

import difflib
import unicodedata
from collections.abc import Iterable, Iterator, Sequence

from hitfast.errors import InputError, listed, printable

Category = tuple[str, ...]
"""The names from the top of the tree down to a node. The root is the empty tuple."""

MAX_NODES = 10_000  # the tables of node pairs grow with the square of this
MAX_DEPTH = 100


def as_category(path: str | Sequence[str]) -> Category:
    """Read "dog/samoyed" or ("dog", "samoyed"), with accents in one spelling: macOS stores them decomposed."""
    names = path.split("/") if isinstance(path, str) else path
    return tuple(unicodedata.normalize("NFC", name) for name in names if name)


def loosely(category: Category) -> Category:
    plain = (unicodedata.normalize("NFKC", name).casefold() for name in category)
    return tuple(name.replace("_", " ").replace("-", " ").strip().rstrip(".") for name in plain)


def inner_nodes(categories: Iterable[Category]) -> set[Category]:
    """All that stands above any of them."""
    inner: set[Category] = set()
    for category in categories:
        if len(category) > MAX_DEPTH:
            raise InputError(f"a category under {category[0]!r} has {len(category):,} levels; the limit is {MAX_DEPTH}")
        inner.update(category[:depth] for depth in range(len(category)))
    return inner


class CategoryTree:
    """A tree of any shape. Nodes are numbered level by level, by name within a level; the root is node 0."""

    def __init__(self, leaves: Iterable[str | Sequence[str]]) -> None:
        categories = {as_category(leaf) for leaf in leaves}
        inner = inner_nodes(categories)
        if mixed := sorted(categories & inner):
            names = listed([repr("/".join(category) or "/") for category in mixed], 5)
            raise InputError(f"{names} has both images and subcategories; move those images into a subcategory")
        if len(categories) < 2:
            found = listed(["/".join(category) or "images without a category" for category in categories]) or "none"
            raise InputError(f"training needs at least two categories, such as cat/ and dog/; found {found}")
        self.nodes: list[Category] = sorted(categories | inner, key=lambda category: (len(category), category))
        if len(self.nodes) > MAX_NODES:
            raise InputError(f"the category tree has {len(self.nodes):,} nodes; the limit is {MAX_NODES:,}")
        self.index = {category: node for node, category in enumerate(self.nodes)}
        self.leaves = [self.index[category] for category in sorted(categories)]
        self.children: list[list[int]] = [[] for _ in self.nodes]
        for node, category in enumerate(self.nodes[1:], 1):
            self.children[self.index[category[:-1]]].append(node)

    def __len__(self) -> int:
        return len(self.nodes)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CategoryTree) and self.nodes == other.nodes

    def __repr__(self) -> str:
        return "\n".join(line for _, line in self.outline())

    def outline(self) -> list[tuple[int, str]]:
        """Each node with its line in a drawing of the tree."""
        return [(0, "root"), *self._branches(0, "")]

    def _branches(self, node: int, indent: str) -> Iterator[tuple[int, str]]:
        for child in self.children[node]:
            last = child == self.children[node][-1]
            yield child, f"{indent}{'└── ' if last else '├── '}{printable(self.name(child))}"
            yield from self._branches(child, indent + ("    " if last else "│   "))

    def name(self, node: int) -> str:
        return self.nodes[node][-1] if node else "root"

    def path(self, node: int) -> str:
        return "/".join(self.nodes[node]) or "root"

    def label(self, node: int) -> str:
        """The node's name, or its path if another node has that name too."""
        namesakes = sum(category[-1:] == self.nodes[node][-1:] for category in self.nodes)
        return self.path(node) if namesakes > 1 else self.name(node)

    def address(self, node: int) -> str:
        """A target that `find` can take for no other node."""
        return "/" + "/".join(self.nodes[node])

    @property
    def leaf_paths(self) -> list[str]:
        return [self.path(leaf) for leaf in self.leaves]

    @property
    def levels(self) -> list[list[int]]:
        """The classes of each level under the root. A leaf that ends early stands again on each deeper level."""
        levels, level = [], [0]
        for _ in self.nodes[-1]:
            level = [child for node in level for child in self.children[node] or [node]]
            levels.append(level)
        return levels

    def ancestors(self, node: int) -> list[int]:
        """The nodes above this one, from the root down."""
        category = self.nodes[node]
        return [self.index[category[:depth]] for depth in range(len(category))]

    def leaves_under(self, node: int) -> list[int]:
        category = self.nodes[node]
        return [leaf for leaf in self.leaves if self.nodes[leaf][: len(category)] == category]

    def find(self, target: str) -> int:
        """The node with this name, or whose path ends so. A leading slash anchors the path at the root."""
        if not isinstance(target, str):
            raise InputError(f"a target is one category's name or path, not {target!r}")
        wanted, anchored = as_category(target), target.startswith("/")
        if wanted in self.index and (anchored or len(wanted) > 1):
            return self.index[wanted]
        for spell in (tuple, loosely):
            endings = (category if anchored else category[-len(wanted) :] for category in self.nodes)
            matches = [node for node, ending in enumerate(endings) if wanted and spell(ending) == spell(wanted)]
            if len(matches) > 1:
                paths = [self.path(node) if len(self.nodes[node]) > 1 else self.address(node) for node in matches]
                raise InputError(f"the target {target!r} is ambiguous; choose from {listed(paths)}")
            if matches:
                return matches[0]
        if loosely(wanted) == ("root",):
            return 0
        names = list(dict.fromkeys(self.name(node) for node in range(len(self))))
        close = difflib.get_close_matches(wanted[-1] if wanted else "", names, 1)
        hint = f" (did you mean {close[0]!r}?)" if close else ""
        raise InputError(f"unknown target {target!r}{hint}; choose from {listed(names)}")
