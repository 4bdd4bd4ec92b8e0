import os
import subprocess
import sys
from pathlib import Path

import pytest

HOOK = Path(__file__).parents[2] / "hook"
SCRIPT = """
import importlib.util, sys
import sb3_ac_family_hook

class Delegating:
    def find_spec(self, name, path=None, target=None):
        specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        return next(filter(None, specs), None)

sys.meta_path.insert(int(sys.argv[1]), Delegating())
assert importlib.util.find_spec("rl_zoo3")
import rl_zoo3
"""


@pytest.mark.parametrize("position", [0, 1], ids=["before", "after"])
def test_the_hook_registers_once_beside_another_finder_that_delegates(tmp_path, position):
    (tmp_path / "rl_zoo3.py").write_text("")
    (tmp_path / "sb3_ac_family").mkdir()
    (tmp_path / "sb3_ac_family" / "zoo.py").write_text("def register(): print('registered')")
    command = [sys.executable, "-S", "-B", "-c", SCRIPT, str(position)]
    done = subprocess.run(command, cwd=tmp_path, env={"PYTHONPATH": os.fspath(HOOK)}, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("registered\n", "")
