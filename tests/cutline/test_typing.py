"""What mypy, and so an editor, sees in a user's project that has Cutline installed."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import cutline

PACKAGES = ("cutline", "edge_client", "cloud_server", "dag", "shared")
SEEN = {
    "cutline.connect('url', 'name')": "Split",
    "split.__enter__()": "Split",
    "split.run(1)": "Result",
    "split.run(1).timings": "dict[str, float]",
    "split.run(1).fallback": "str | None",
    "split.predict('cat.jpg').top[0].score": "float",
    "next(split.watch(0))": "Prediction",
    "split.cuts": "list[str]",
    "next(split.stream([1], results=True))": "Result",
    "cutline.prepare(model, (), 'out').cuts": "list[str]",
    "cutline.CutlineError().code": "str",
}


def test_every_documented_name_has_its_type(tmp_path):
    for (
        package
    ) in PACKAGES:  # mypy takes what is on the PYTHONPATH for installed, and asks each for its py.typed
        shutil.copytree(Path(cutline.__file__).parents[1] / package, tmp_path / "site" / package)
    (project := tmp_path / "project").mkdir()
    lines = ["import typing, cutline", "split: cutline.Split", "model: typing.Any", "cutline.missing"]
    lines += [f"reveal_type({code})" for code in (*SEEN, *(f"cutline.{name}" for name in cutline.__all__))]
    (project / "app.py").write_text("\n".join(lines))
    slow = "torch.*,fastapi.*,starlette.*,onnx.*,onnx_ir.*,onnxscript.*,transformers.*,timm.*,torchvision.*,sympy.*,ray.*"
    (project / "mypy.ini").write_text(
        f"[mypy]\n[mypy-{slow}]\nfollow_imports = skip\nfollow_imports_for_stubs = true\n"
    )
    env = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    said = subprocess.run(
        [sys.executable, "-m", "mypy", "app.py"], cwd=project, env=env, capture_output=True, text=True
    )
    types = [re.sub(r"(\w+\.)+", "", one) for one in re.findall(r'Revealed type is "(.*)"', said.stdout)]
    assert types[: len(SEEN)] == list(SEEN.values()), said.stdout
    assert len(types) == len(SEEN) + len(cutline.__all__) and "Any" not in types
    assert re.findall(r"error: (.*?)  ", said.stdout) == ['Module has no attribute "missing"']
