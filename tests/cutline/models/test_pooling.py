"""A sentence-transformers model's settings are followed, or it gives no embedding. The weights are random."""

import json

import numpy as np
import pytest
import torch
from transformers import BertConfig, BertModel
from transformers.utils import is_peft_available

from cutline.models.sources import load_model
from cutline.server_process import ServerProcess
from shared.errors import BadOption

POOLING, ENCODER, MODEL = "1/config.json", "sentence_bert_config.json", "config_sentence_transformers.json"
MEAN = {"word_embedding_dimension": 8, "pooling_mode_mean_tokens": True, "pooling_mode_cls_token": False}
TOKENS = {"input_ids": np.array([[3, 7, 9, 0]]), "attention_mask": np.array([[1, 1, 1, 0]])}


def modules(*kinds):
    names = (kind if "." in kind else f"sentence_transformers.models.{kind}" for kind in kinds)
    return [{"path": str(index or ""), "type": name} for index, name in enumerate(names)]


def publish(repo, files):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    model = BertModel(BertConfig(vocab_size=20, **sizes)).eval()
    model.save_pretrained(repo)
    usual = {"modules.json": modules("Transformer", "Pooling", "Normalize"), POOLING: MEAN}
    for name, contents in (usual | files).items():
        (repo / name).parent.mkdir(exist_ok=True)
        (repo / name).write_text(contents if isinstance(contents, str) else json.dumps(contents))
    return model


@pytest.mark.parametrize(
    ("file", "contents", "cause"),
    [
        (POOLING, MEAN | {"include_prompt": False}, "include_prompt"),
        (POOLING, MEAN | {"pooling_mode_weightedmean_tokens": True}, "weightedmean"),
        (POOLING, {"pooling_mode": "mean_sqrt_len_tokens"}, "mean_sqrt_len_tokens"),
        (POOLING, MEAN | {"temperature": 2}, "temperature"),
        (POOLING, "{", "damaged"),
        (ENCODER, {"do_lower_case": True}, "do_lower_case"),
        (ENCODER, {"config_args": {"num_hidden_layers": 0}}, "config_args"),
        (ENCODER, {"transformer_task": "fill-mask"}, "transformer_task"),
        (MODEL, {"prompts": {"query": "query: "}, "default_prompt_name": "query"}, "default_prompt_name"),
        (MODEL, {"model_type": "SparseEncoder"}, "model_type"),
        ("2/config.json", {"module_input_name": "token_embeddings"}, "module_input_name"),
        ("modules.json", modules("Transformer", "Pooling", "Dense"), "Dense"),
        ("modules.json", modules("Transformer", "Normalize", "Pooling"), "Normalize"),
        ("modules.json", modules("their_own.Transformer", "Pooling"), "their_own"),
    ],
)
def test_a_setting_that_is_not_followed_is_named(tmp_path, file, contents, cause):
    publish(tmp_path, {file: contents})
    source = load_model(f"hf:{tmp_path}")
    assert "pooling" not in (source.embedding or {})
    assert any(cause in note and "no embedding" in note for note in source.notes)


def test_naming_the_task_does_not_put_another_pooling_in_its_place(cli, tmp_path):
    publish(tmp_path / "repo", {"modules.json": modules("Transformer", "Pooling", "Dense")})
    np.savez(text := tmp_path / "text.npz", **TOKENS)
    done = cli(
        "prepare", f"hf:{tmp_path}/repo", "--example", text, "--task", "embedding", "--out", tmp_path / "m"
    )
    assert done.returncode == 1 and "Dense" in done.stderr


@torch.no_grad()
def test_the_publishers_limits_on_tokens_and_on_values_are_kept(cli, tmp_path):
    settings = {
        POOLING: MEAN | {"include_prompt": True},
        ENCODER: {"max_seq_length": 3, "do_lower_case": False},
        MODEL: {"truncate_dim": 5, "prompts": {"query": "query: "}, "default_prompt_name": None},
    }
    model = publish(tmp_path / "repo", settings)
    np.savez(text := tmp_path / "text.npz", **TOKENS)
    np.savez(long := tmp_path / "long.npz", input_ids=[[3, 7, 9, 4]], attention_mask=[[1, 1, 1, 1]])
    cli("prepare", f"hf:{tmp_path}/repo", "--example", text, "--out", tmp_path / "m")
    with ServerProcess(tmp_path / "m") as server:
        done = cli("infer", text, long, "--server", server.url, "--model", "m", "--json")
    vector = model(torch.tensor([[3, 7, 9]])).last_hidden_state[0].mean(0)
    np.testing.assert_allclose(json.loads(done.stdout)["embedding"], (vector / vector.norm())[:5], atol=1e-5)
    assert done.returncode == 1 and "max_length=3" in done.stderr


@torch.no_grad()
def test_tokens_without_a_batch_axis_may_leave_out_their_types(cli, tmp_path):
    model = publish(tmp_path / "repo", {})
    np.savez(example := tmp_path / "example.npz", **TOKENS, token_type_ids=np.zeros((1, 4), int))
    np.savez(text := tmp_path / "text.npz", input_ids=[3, 7, 9], attention_mask=[1, 1, 1])
    cli("prepare", f"hf:{tmp_path}/repo", "--example", example, "--out", tmp_path / "m")
    with ServerProcess(tmp_path / "m") as server:
        done = cli("infer", text, "--server", server.url, "--model", "m", "--json")
    vector = model(torch.tensor([[3, 7, 9]])).last_hidden_state[0].mean(0)
    np.testing.assert_allclose(json.loads(done.stdout)["embedding"], vector / vector.norm(), atol=1e-5)


@pytest.mark.skipif(is_peft_available(), reason="transformers then loads the adapter")
def test_an_adapter_is_not_left_out(tmp_path):
    publish(tmp_path, {"adapter_config.json": {"peft_type": "LORA"}})
    with pytest.raises(BadOption, match="adapter"):
        load_model(f"hf:{tmp_path}")
