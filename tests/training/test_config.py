import pytest

from hitfast import HITTrainer, InputError
from hitfast.hit.config import configure
from hitfast.training.config import read_settings
from tests import tiny


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"recipe": "slow"}, "recipe must be one of fast, paper, not 'slow'"),
        ({"bach_size": 4}, "did you mean 'batch_size'"),
        ({"steps": 100}, "as --minutes or --steps"),
        ({"batch_size": 0}, "whole number of at least 1"),
        ({"batch_size": True}, "whole number"),
        ({"lr": "1e-4"}, "lr must be a number"),
        ({"lr": float("inf")}, "lr must be a number"),
        ({"augment": "no"}, "true or false"),
        ({"size": 100}, "multiple of 8, such as 96 or 104"),
        ({"recipe": "paper", "size": 32}, "at least 64"),
        ({"styles_per_source": 1}, "diversity_weight"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(InputError, match=message):
        configure(settings, "cuda")


def test_arguments_go_over_the_file_and_the_file_over_the_recipe(tmp_path):
    (tmp_path / "a.toml").write_bytes(b"\xef\xbb\xbfalpha = 20\r\nseed = 3\r\nlr = 3e-4\r\n")
    trainer = tiny.trainer(tmp_path / "run", tiny.PAPER, config=tmp_path / "a.toml", seed=4)
    trainer.save()
    config = trainer.config
    assert (config.alpha, config.seed, config.lr, config.beta1) == (20, 4, 3e-4, 0.5)
    assert configure(read_settings(tmp_path / "run/config.json"), "cpu") == config
    with pytest.raises(InputError, match="of the recipe 'paper', not of 'fast'"):
        HITTrainer(tiny.dataset(), tmp_path / "other", config=tmp_path / "run/config.json", recipe="fast")


def test_a_broken_file_names_the_place(tmp_path):
    (tmp_path / "a.toml").write_text("size = 64\nrecipe = paper\n")
    with pytest.raises(InputError, match=r"a\.toml.*line 2"):
        read_settings(tmp_path / "a.toml")
