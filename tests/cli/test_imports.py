"""A command starts quickly because it leaves out the packages that take seconds to import."""

import subprocess
import sys

from tests import tiny

COMMANDS = """
import sys
from hitfast.cli import app

def run(command, without):
    app(command.split(), standalone_mode=False)
    assert not (found := sys.modules.keys() & without), (command, found)

run("inspect data", {"torch", "scipy.ndimage"})
slow = {"timm", "torch._dynamo", "matplotlib"}
run("train data --out run --steps 1 --size 32 --batch-size 2 --backbone net --device cpu", slow)
run("translate run data/a/0.png --like data/b/0.png --out out --device cpu", slow)
"""


def test_commands_import_only_what_they_use(tmp_path, monkeypatch, pytestconfig):
    tiny.write_tree(tmp_path / "data", ["a", "b"])
    tiny.write_backbone(tmp_path / "net", "resnet18")
    monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath), prepend=":")
    subprocess.run([sys.executable, "-c", COMMANDS], cwd=tmp_path, check=True)
