import json
import math

import numpy as np
import pytest
import torch
from matplotlib.text import Text
from PIL import Image

from hitfast import HIT, InputError
from hitfast.data.tree import CategoryTree
from hitfast.hit import gaussian_plots
from hitfast.hit.config import HITConfig
from hitfast.hit.plots import levels_sheet, write_plots
from hitfast.lettering import lettering
from hitfast.metrics.plots import curves_figure
from hitfast.training.sheets import contact_sheet
from tests import tiny

AWKWARD = ["$\\frac$/_hidden", "$\\frac$/$5 or $6", "кошка/γάτα", "кошка/猫\x1b[0m", "x" * 300]


def model_of(leaves, **settings):
    return HIT(HITConfig(size=32, width=8, **settings), CategoryTree(leaves))


def texts(figure):
    figure.draw_without_rendering()
    return [label.get_text() for label in figure.findobj(Text)]


def test_an_ellipse_holds_its_gaussian_to_two_deviations():
    mean, variance = torch.tensor([[0.0, 0, 0], [3, 3, 0], [0, 0, 2]]), torch.tensor([[9.0, 4, 0.25]]).repeat(3, 1)
    centres, covariances = gaussian_plots.by_pca(mean, variance)
    torch.testing.assert_close(torch.pdist(centres), torch.pdist(mean), atol=1e-3, rtol=0)
    samples = mean[1] + torch.randn(4000, 3, generator=torch.Generator().manual_seed(0)) * variance[1].sqrt()
    plane = torch.linalg.lstsq(mean[1:], centres[1:]).solution
    inside = gaussian_plots._ellipse(centres[1], covariances[1]).contains_points((samples @ plane).numpy(), radius=0)
    assert inside.mean() == pytest.approx(1 - math.exp(-2), abs=0.02)


def test_the_matrix_is_each_row_against_each_column_in_tree_order():
    model = model_of(["a/x", "b"])
    (axes, _), (mean, logvar) = gaussian_plots.divergence_figure(model, 0).axes, model.gaussians.moments()
    assert [label.get_text() for label in axes.get_yticklabels()] == ["root/", "a/", "x", "b"]
    x, a = (torch.distributions.Normal(mean[i], (logvar[i] / 2).exp()) for i in map(model.tree.find, "xa"))
    assert axes.images[0].get_array()[2, 1] == pytest.approx(torch.distributions.kl_divergence(x, a).sum().item(), 1e-4)
    assert sorted(map(tuple, axes.collections[0].get_offsets().tolist())) == [(0, 1), (0, 2), (0, 3), (1, 2)]


@pytest.mark.filterwarnings("error")  # a missing glyph is a warning
def test_names_stay_text():
    model = model_of(AWKWARD, style_dim=1, alpha=0, margin=0)
    for figure in (
        gaussian_plots.ellipses_figure(model, 0, gaussian_plots.by_pca),
        gaussian_plots.divergence_figure(model, 0),
    ):
        shown = "\n".join(texts(figure))
        assert all(name in shown for name in ("_hidden", "$5 or $6", "γάτα", "\\x1b[0m"))


def test_sheets_tell_names_apart_in_any_script():
    names = ["кот", "пёс", "猫", "犬", "a_very_long_name_that_ends_in_1", "a_very_long_name_that_ends_in_2"]
    assert len({contact_sheet([[tiny.picture()]], [name]).tobytes() for name in names}) == len(names)
    assert lettering("кот").text == "кот"
    assert lettering("猫").text in ("猫", "\\u732b")


def test_a_large_tree_is_cut_and_says_so():
    model = model_of([f"{branch}/{leaf}" for branch in range(9) for leaf in range(70)])
    figure = gaussian_plots.ellipses_figure(model, 0, gaussian_plots.by_pca)
    assert "4 more branches are not shown" in figure.get_supxlabel()
    assert figure.axes[1].get_title() == "0 (59 of 70)"
    assert "top 10 of 640 nodes" in gaussian_plots.divergence_figure(model, 0).axes[0].get_title()


def test_curves_average_a_long_log_and_pass_over_gaps_and_half_a_line(tmp_path):
    lines = [json.dumps({"step": i, "generator/image": None if i == 7 else 2 * i}) + "\n" for i in range(5000)]
    (log := tmp_path / "log.jsonl").write_text("".join(lines) + '{"step": 50')
    steps, values = curves_figure(log).axes[0].lines[0].get_data()
    assert len(steps) == 100
    np.testing.assert_allclose(values, 2 * steps)
    log.write_text("".join([lines[0], "?\n", lines[1]]))
    with pytest.raises(InputError, match="line 2 of"):
        curves_figure(log)


def test_the_sheet_has_a_column_for_each_node_down_to_the_leaf():
    model, photo = model_of(tiny.RAGGED), tiny.picture(size=(32, 32))
    sheet = levels_sheet(model, photo, model.tree.find("beagle"), seed=1)
    assert sheet.width == 5 * 98 - 2  # the source, root, dog, hound, beagle
    expected = model.translate(photo, "beagle", n=6, seed=1)[0].resize((96, 96), Image.Resampling.BICUBIC)
    assert sheet.crop((4 * 98, 20, sheet.width, 116)).tobytes() == expected.tobytes()


def test_a_lone_model_file_has_no_losses_and_replaces_nothing_in_out(tmp_path, caplog):
    model_of(["cat", "dog"]).save(tmp_path / "pets.safetensors")
    files = write_plots(tmp_path / "pets.safetensors", under="cat")
    assert files == [tmp_path / "pets-plots" / name for name in ("gaussians.png", "divergences.png")]
    assert "--image" in caplog.text
    with pytest.raises(InputError, match="already exists"):
        write_plots(tmp_path / "pets.safetensors", tmp_path / "pets-plots")
