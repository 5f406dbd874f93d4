import pytest
import torch

from hitfast import InputError
from hitfast.data import batches as module
from hitfast.data.batches import Batches
from hitfast.data.catalog import read_catalog
from hitfast.data.checking import ImageFile
from tests import tiny

CPU = torch.device("cpu")
DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def drawn(batches, steps, device="cpu"):
    rng = torch.Generator(device).manual_seed(0)
    return [[x.clone() for x in batches.load(step) or batches.current(rng)] for step in steps]


@pytest.mark.parametrize(
    ("options", "share"),
    [({"balanced": True}, 0.5), ({}, 0.1), ({"balanced": True, "emphasis": torch.tensor([0, 3, 1])}, 0.75)],
)
def test_batches_are_labelled_mirrored_and_balanced(options, share):
    left_lit = torch.tensor([[255, 0], [255, 0]], dtype=torch.uint8)
    catalog = read_catalog([(left_lit, "rare")] + [(left_lit * 0, "usual")] * 9, 0)
    ((images, leaves),) = drawn(Batches(catalog.train, 2, 4000, CPU, **options), [0])
    rare = leaves == catalog.tree.find("rare")
    assert torch.equal(rare, images.amax((1, 2, 3)) == 1)
    assert rare.float().mean() == pytest.approx(share, abs=0.03)
    assert images[rare, 0, 0, 0].mean() == pytest.approx(0, abs=0.15)


@DEVICES
def test_where_the_images_are_kept_does_not_change_the_batches(tmp_path, monkeypatch, device):
    examples, reads, read = read_catalog(tiny.write_tree(tmp_path, each=5)).train, [], ImageFile.square
    monkeypatch.setattr(ImageFile, "square", lambda file, size: reads.append(file) or read(file, size))

    def run():
        batches = Batches(examples, 8, 4, torch.device(device))
        return batches.streams, len(reads), drawn(batches, range(5, 60), device)

    streams, read_first, expected = run()
    assert (streams, read_first, len(reads)) == (False, 30, 30)
    monkeypatch.setattr(module, "_MOST_READ_FIRST", 0)
    streams, read_first, kept_as_drawn = run()
    assert (streams, read_first, len(reads)) == (False, 30, 60)
    monkeypatch.setattr("hitfast.data.workers._MEMORY_SHARE", 1e-12)
    streams, _, streamed = run()
    assert streams
    torch.testing.assert_close([kept_as_drawn, streamed], [expected] * 2, rtol=0, atol=0)


def test_a_dataset_that_fits_is_read_in_one_pass():
    class Counting(torch.utils.data.Dataset):
        reads = 0

        def __len__(self):
            return 200

        def __getitem__(self, i):
            self.reads += 1
            return torch.zeros(3, 4, 4), "ab"[i % 2]

    data = Counting()
    drawn(Batches(read_catalog(data, size=4).train, 4, 8, CPU), range(5))
    assert data.reads == 200 + 64  # and a sample for the range of its values


@pytest.mark.parametrize("stream", [False, True])
def test_a_file_that_goes_bad_is_named_once_and_never_shown(tmp_path, caplog, stream):
    examples = read_catalog(tiny.write_tree(tmp_path, ["a", "b"], each=1)).train
    (tmp_path / "a/0.png").write_text("broken")
    batches = Batches(examples, 8, 16, CPU, stream=stream)
    good = drawn(Batches(examples[1:], 8, 16, CPU), range(40))
    torch.testing.assert_close(drawn(batches, range(40)), good, rtol=0, atol=0)
    assert caplog.text.count("a/0.png") == 1
    assert not batches.lost


def test_a_set_that_is_gone_gives_no_batch(tmp_path):
    examples = read_catalog(tiny.write_tree(tmp_path / "data")).train
    (tmp_path / "data").rename(tmp_path / "moved")
    with pytest.raises(InputError, match=r"no longer be read .*No such file"):
        Batches(examples, 8, 4, CPU, stream=True).load(0)
