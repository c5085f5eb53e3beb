import numpy as np
import pytest
import torch
from transformers.modeling_outputs import ImageClassifierOutput

from cutline.files.outputs import save_output
from shared.errors import BadOption

X = torch.arange(4.0, requires_grad=True)


@pytest.mark.parametrize(
    ("output", "keys"),
    [
        (X, ["output"]),
        (
            ImageClassifierOutput(logits=X, hidden_states=(X, X)),
            ["logits", "hidden_states.0", "hidden_states.1"],
        ),
        ([{"boxes": X, "masks": None}], ["0.boxes"]),
        ({"file": X.bfloat16()}, ["file"]),
    ],
)
def test_npz_keys_are_dotted(tmp_path, output, keys):
    save_output(output, tmp_path / "out.npz")
    with np.load(tmp_path / "out.npz") as saved:
        assert {key: saved[key].tolist() for key in saved} == {key: X.tolist() for key in keys}


def test_npy_takes_the_only_tensor(tmp_path):
    save_output(ImageClassifierOutput(logits=X.bfloat16()), tmp_path / "new" / "out.npy")
    saved = np.load(tmp_path / "new" / "out.npy")
    assert saved.dtype == np.float32 and saved.tolist() == X.tolist()


def test_pt_loads_without_the_models_classes(tmp_path):
    save_output((ImageClassifierOutput(logits=X.bfloat16()), None), tmp_path / "out.pt")
    first, second = torch.load(tmp_path / "out.pt", weights_only=True)
    assert torch.equal(first["logits"], X.bfloat16()) and second is None


@pytest.mark.parametrize(("name", "message"), [("out.npy", "one tensor"), ("out.txt", "format")])
def test_a_refusal_leaves_the_old_file_alone(tmp_path, name, message):
    (tmp_path / name).write_text("old")
    with pytest.raises(BadOption, match=message):
        save_output((X, X), tmp_path / name)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
