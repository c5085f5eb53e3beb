import subprocess
import sys

from dag.bundle.writer import staged

_PREPARING = """
import sys, pathlib
from dag.bundle.writer import staged
with staged(pathlib.Path(sys.argv[1])) as folder:
    (folder / "weights").write_bytes(b"large")
    print(flush=True)
    input()
"""


def test_the_next_prepare_removes_what_a_killed_one_left_and_nothing_else(tmp_path):
    def prepare_another(name):
        with staged(tmp_path / name):
            pass
        return list(tmp_path.glob(".*/new/weights"))

    (tmp_path / ".model.notes").mkdir()
    command = [sys.executable, "-c", _PREPARING, tmp_path / "model"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        assert prepare_another("meanwhile")
        process.kill()
    assert not prepare_another("model")
    assert sorted(path.name for path in tmp_path.iterdir()) == [".model.notes", "meanwhile", "model"]
