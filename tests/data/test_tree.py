import pytest

from hitfast import InputError
from hitfast.data.tree import MAX_NODES, CategoryTree
from tests.tiny import RAGGED


def test_a_leaf_that_ends_early_stands_on_each_deeper_level():
    tree = CategoryTree(RAGGED)
    assert [[tree.name(node) for node in level] for level in tree.levels] == [
        ["bird", "cat", "dog"],
        ["bird", "persian", "siamese", "hound", "samoyed"],
        ["bird", "persian", "siamese", "basset", "beagle", "samoyed"],
    ]
    assert [tree.path(node) for node in tree.ancestors(tree.find("beagle"))] == ["root", "dog", "dog/hound"]
    assert tree == CategoryTree(reversed(RAGGED)) == CategoryTree(tree.leaf_paths)


def test_it_prints_as_a_tree_with_names_as_text():
    assert str(CategoryTree(["a/x", "a/\x1b[2J", "b"])) == "root\n├── a\n│   ├── \\x1b[2J\n│   └── x\n└── b"


TREE = CategoryTree(["cat/white", "cat/Maine_Coon", "dog/white", "dog/cat", "dog/caf\u00e9", "x/A", "x/a"])


@pytest.mark.parametrize(
    ("target", "path"),
    [
        ("dog", "dog"),
        ("dog/", "dog"),
        ("dog/white", "dog/white"),
        ("maine coon", "cat/Maine_Coon"),
        ("cafe\u0301", "dog/caf\u00e9"),
        ("/cat", "cat"),
        ("A", "x/A"),
        ("root", "root"),
        ("/", "root"),
    ],
)
def test_find(target, path):
    assert TREE.path(TREE.find(target)) == path


def test_every_node_has_an_address():
    assert [TREE.find(TREE.address(node)) for node in range(len(TREE))] == list(range(len(TREE)))


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("white", "ambiguous; choose from cat/white, dog/white"),
        ("cat", "ambiguous; choose from /cat, dog/cat"),
        ("dgo", r"unknown target 'dgo' \(did you mean 'dog'\?\); choose from root, cat, dog"),
        ("", "unknown target"),
        (["dog"], "one category's name or path"),
    ],
)
def test_bad_targets_name_the_choices(target, message):
    with pytest.raises(InputError, match=message):
        TREE.find(target)


@pytest.mark.parametrize(
    ("leaves", "message"),
    [
        (["cat"], "at least two categories.*found cat"),
        ([""], "images without a category"),
        (["cat", "cat/persian", "dog"], "'cat' has both images and subcategories"),
        (map(str, range(MAX_NODES)), "limit"),
    ],
)
def test_bad_trees(leaves, message):
    with pytest.raises(InputError, match=message):
        CategoryTree(leaves)
