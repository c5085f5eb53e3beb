"""Files in the format that torch wrote before 1.6."""

import io
import random

import pytest
import torch

from cutline.models.checkpoints import saved_weights
from cutline.models.layer_files import read_layer
from cutline.models.legacy_format import as_zip
from shared.errors import BadInput


def legacy(saved):
    torch.save(saved, file := io.BytesIO(), _use_new_zipfile_serialization=False)
    return file.getvalue()


def test_every_tensor_is_kept_with_its_type_strides_and_sharing():
    whole = torch.randn(6, 5)
    kinds = (
        torch.float64,
        torch.float16,
        torch.bfloat16,
        torch.int64,
        torch.uint8,
        torch.bool,
        torch.complex64,
    )
    saved = {f"{kind}.{copy}": (9 * torch.rand(7)).to(kind) for kind in kinds for copy in range(20)}
    saved |= {"whole": whole, "view": whole[2:].T, "empty": torch.ones(0), "scalar": torch.tensor(3)}
    loaded = torch.load(as_zip(io.BytesIO(legacy(saved))), weights_only=True)
    torch.testing.assert_close(loaded, saved, rtol=0, atol=0, check_stride=True)
    assert loaded["view"].data_ptr() == loaded["whole"][2].data_ptr()


def test_a_checkpoint_that_is_cut_short_is_refused(tmp_path):
    data = legacy(torch.nn.Linear(8, 8).state_dict())
    for length in range(0, len(data), 7):
        (tmp_path / "old.pth").write_bytes(data[:length])
        with pytest.raises(BadInput, match=r"old\.pth is damaged"):
            saved_weights(tmp_path / "old.pth")


def test_a_layer_file_with_bytes_missing_is_refused(tmp_path):
    data, rng = legacy(torch.nn.Linear(2, 2).state_dict()), random.Random(0)
    for _ in range(300):
        at = rng.randrange(len(data))
        (tmp_path / "old.pkl").write_bytes(data[:at] + data[at + rng.randint(1, 9) :])
        with pytest.raises(BadInput, match=r"old\.pkl"):
            read_layer(tmp_path / "old.pkl", trust_code=False)


def test_a_whole_model_is_named_and_not_loaded(tmp_path):
    (tmp_path / "old.pth").write_bytes(legacy(torch.nn.Linear(2, 2)))
    with pytest.raises(BadInput, match=r"pickled torch\.nn\.modules\.linear\.Linear"):
        saved_weights(tmp_path / "old.pth")
