from pathlib import Path

import pytest

from hitfast import InputError
from hitfast.data.catalog import read_catalog
from hitfast.data.files import Findings
from hitfast.data.manifests import list_manifest
from tests import tiny

CLEAN = "path,category\nimg/a 1.jpg,dog/big one\nimg/é.PNG,café\nimg/a 1.jpg,café\n"
EXPECTED = [("a 1.jpg", "café"), ("é.PNG", "café"), ("a 1.jpg", "dog/big one")]


@pytest.fixture
def read(tmp_path):
    (tmp_path / "img").mkdir()
    for name in ("a 1.jpg", "é.PNG", "c.jpg"):
        tiny.picture().save(tmp_path / "img" / name)

    def read(text, encoding="utf-8", part="train"):
        (tmp_path / "table.csv").write_bytes(text.encode(encoding))
        catalog = read_catalog(tmp_path / "table.csv")
        return [(Path(source).name, catalog.tree.path(leaf)) for source, leaf in getattr(catalog, part)]

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(("separator", "newline"), [(",", "\n"), (";", "\r\n"), ("\t", "\r"), (" ", "\r\n")])
def test_however_it_was_saved(read, caplog, encoding, separator, newline):
    assert read(CLEAN.replace(",", separator).replace("\n", newline), encoding) == EXPECTED
    assert not caplog.text


@pytest.mark.parametrize(
    ("label", "encoding"), [("café", "cp1252"), ("café", "mac_roman"), ("кот", "cp1251"), ("猫", "shift_jis")]
)
def test_a_code_page_is_never_guessed(read, label, encoding):
    with pytest.raises(InputError, match=r"line 3 .* not text in UTF-8.* as CSV UTF-8"):
        read(f"path,category\rimg/c.jpg,dog\rimg/a 1.jpg,{label}\r", encoding)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("labels", [("犬", "猫"), ("狗", "猫"), ("©§", "кот")])
def test_unicode_is_never_taken_for_a_code_page(read, encoding, labels):
    text = "path,category\n" + "".join(f"img/c.jpg,{label}\n" for label in labels) * 100
    assert tuple(leaf for _, leaf in read(text, encoding)) == labels


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.partition("\n")[2],
        "My pets,,\nsep=,\n,,\n" + CLEAN.replace("\n", ",,\n\n"),
        CLEAN + CLEAN,
        "weight;label;path\n0,5;./café|dog/big one;img/a 1.jpg\n1,5;café;img/é.PNG",
        CLEAN.replace("/", "\\"),
        CLEAN.replace(",", " , ").replace("dog/", "dog / "),
        ',Label,Note,File Name\n0,dog/big one|café,"x, y",./img/a 1.jpg\n1,café,,img/é.PNG',
        ',file,species\n0,img/a 1.jpg,"dog/big one; café"\n1,img/é.PNG,café',
        '# a comment\n"img/a 1.jpg"   dog/big one\nimg/é.PNG café\n# img/c.jpg cat\nimg/a 1.jpg café',
    ],
)
def test_however_it_was_typed(read, caplog, text):
    assert read(text) == EXPECTED
    assert not caplog.text


def test_a_split_column_holds_out_only_what_is_never_trained(read, caplog):
    text = "path,label,split\nimg/a 1.jpg,0,train\nimg/é.PNG,1,Train\nimg/c.jpg,1,val\nimg/a 1.jpg,1,test\n"
    assert read(text, part="held_out") == [("c.jpg", "1")]
    assert "also listed for training" in caplog.text


def test_an_image_of_several_categories_is_on_one_side(tmp_path):
    tiny.write_tree(tmp_path, ["faces"], each=60)
    (tmp_path / "list.txt").write_text("\n".join(f"faces/{i}.png hair/{i % 2}|age/{i % 3}" for i in range(60)))
    catalog = read_catalog(tmp_path / "list.txt")
    train, held_out = ({source for source, _ in side} for side in (catalog.train, catalog.held_out))
    assert held_out
    assert train.isdisjoint(held_out)
    assert len(catalog.train) + len(catalog.held_out) == 120


def test_lines_that_cannot_be_used_are_named(read, caplog):
    assert read(CLEAN.replace("\n", "\nimg/c.jpg,\n", 1) + ",cat\nimg/gone.jpg,café\nimg/c.jpg,#N/A") == EXPECTED
    for problem in ("line 2 of", "line 8 of", "line 6 of", "gone.jpg: No such file"):
        assert problem in caplog.text


@pytest.mark.parametrize("twin", ["Café", "café.", "\uff43afé"])
def test_categories_that_differ_only_in_spelling_are_pointed_out(read, caplog, twin):
    read(f"{CLEAN}img/c.jpg,{twin}\n")
    assert "{!r}, {!r} differ only in spelling".format(*sorted([twin, "café"])) in caplog.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no line with an image and its category"),
        ("img/c.jpg\nimg/é.PNG\n", "no line with an image and its category"),
        ("path,species,breed\nimg/c.jpg,dog,pug\n", "which column .* category among 'path', 'species', 'breed'"),
        ("c.jpg,cat\nd.jpg,dog\n", "none of the images .* paths start from"),
        ("img/c.jpg -1 1 -1\nimg/é.PNG 1 1 -1\n", "line 1 .* several numbers"),
        (CLEAN + "img/c.jpg,black, white\n", "line 5 .* more cells"),
        (CLEAN + 'img/c.jpg,"cat\nimg/é.PNG,dog\n', "line 6 .* quote"),
        (CLEAN + "img/c.jpg,cat/???\n", "line 5 .* lost in saving"),
        ("path,label,split\nimg/c.jpg,a,2\n", "line 2 .* split '2'"),
    ],
)
def test_an_ambiguous_table_gets_the_cause(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)


def test_a_question_mark_is_kept_in_a_remark_and_in_a_trained_models_leaf(tmp_path):
    (tmp_path / "a.jpg").touch()
    (table := tmp_path / "table.csv").write_text("a.jpg,dog/husky (?)\na.jpg,cat/???\n")
    found = list_manifest(table, Findings(), leaves=[("cat", "???")])
    assert [some.category for some in found] == [("cat", "???"), ("dog", "husky (?)")]
    with pytest.raises(InputError, match=r"line 2 .* lost in saving"):
        list_manifest(table, Findings(), leaves=[("cat", "bengal")])
