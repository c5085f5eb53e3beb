"""Each private API does what Cutline needs of it, in the torch that is installed."""

import ast
import subprocess
import sys
from pathlib import Path

import torch
from torch import nn

from dag.pytorch import private

ROOT = Path(__file__).parents[3]
PACKAGES = ("cutline", "edge_client", "cloud_server", "dag", "shared")
NOT_TORCHS = {"_replace", "_asdict", "_fields", "_getframe"}  # named tuples, and sys


def private_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "cls", "super()"):
            yield node.attr
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("torch"):
            yield from (*node.module.split("."), *(alias.name for alias in node.names))


def test_no_other_module_uses_a_private_name_of_another_object():
    found = {
        str(path.relative_to(ROOT))
        for package in PACKAGES
        for path in (ROOT / package).rglob("*.py")
        for name in private_names(ast.parse(path.read_bytes()))
        if name.startswith("_") and not name.startswith("__") and name not in NOT_TORCHS
    }
    assert found == {"dag/pytorch/private.py"}


def test_the_layers_below_torch_answer_the_example_without_it(tiny):
    code = """
import sys, pathlib, numpy
sys.modules["torch"] = None
import dag.planning.report, dag.tables.costs, edge_client.call, edge_client.adapt.controller
from dag.bundle.reader import Bundle
from dag.engines.onnxruntime import OnnxBackend
from shared import codecs
bundle = Bundle(pathlib.Path(sys.argv[1]))
backend, cut, (x,) = OnnxBackend(bundle), bundle.cut("block"), bundle.example_inputs()
head = backend.part(bundle.inputs, cut.crossing)
sent = [codecs.encode(v, codecs.ZSTD) for v in head([x], [x.shape])]
answer = backend.part(cut.crossing, cut.returned)(codecs.decode(sent), [x.shape])
numpy.testing.assert_allclose(answer, bundle.example_outputs(), atol=1e-5)
"""
    subprocess.run([sys.executable, "-c", code, tiny.folder], check=True)


def test_a_modules_tables_are_live_and_keep_unset_entries():
    module = nn.Sequential(nn.BatchNorm1d(2, affine=False))
    tables = private.own_modules(module), private.own_parameters(module[0]), private.own_buffers(module[0])
    module[0].running_mean = mean = torch.ones(2)
    module.append(nn.ReLU())
    assert (list(tables[0]), tables[1]["weight"]) == (["0", "1"], None) and tables[2]["running_mean"] is mean


def test_an_intercepted_module_skips_its_hooks_unless_the_real_call_is_made():
    module = nn.Identity()
    assert not any(private.hook_tables(module))
    module.register_forward_hook(lambda *seen: seen[-1] * 10)
    assert any(private.hook_tables(module))
    private.intercept(module, lambda real, x: real(x) if x else "skipped")
    assert (module(0), module(2)) == ("skipped", 20)


def test_every_convolution_has_one_base():
    assert all(issubclass(kind, private.Convolution) for kind in (nn.Conv1d, nn.Conv3d, nn.ConvTranspose2d))


def test_writes_are_counted():
    weight = torch.zeros(2)
    before = private.write_count(weight)
    weight[:1].add_(1)
    assert private.write_count(weight) > before


def test_layout_versions_decide_how_a_state_dict_loads():
    state = nn.BatchNorm1d(2).state_dict()
    del state["num_batches_tracked"]
    assert private.layout_versions(state)[""]["version"] == 2
    assert nn.BatchNorm1d(2).load_state_dict(state, strict=False).missing_keys
    private.set_layout_versions(state, {"": {"version": 1}})
    assert not nn.BatchNorm1d(2).load_state_dict(state, strict=False).missing_keys


def test_a_scale_is_put_on_the_very_integers():
    integers = torch.tensor([[2**31 - 1], [3]], dtype=torch.int32)
    for scale in ((0.5, 1), ([0.5, 2], [0, 1], 0)):
        assert torch.equal(private.with_scale(integers, *scale).int_repr(), integers)


def test_operators_are_told_apart():
    add, kinds = torch.ops.aten.add_.Tensor, (private.is_operator, private.is_higher_order)
    targets = (add, torch.ops.higher_order.cond, len)
    assert [[kind(target) for kind in kinds] for target in targets] == [
        [True, False],
        [False, True],
        [False, False],
    ]
    assert private.schema_of(add).is_mutable and not private.schema_of(torch.ops.aten.add.Tensor).is_mutable


def test_a_hollow_tensor_sees_operators_and_not_functions():
    class Hollow(torch.Tensor):
        __torch_function__ = private.NO_TORCH_FUNCTION
        __torch_dispatch__ = classmethod(
            lambda cls, func, *_, **__: torch.tensor(func is torch.ops.aten.relu.default)
        )

    hollow = private.hollow_tensor(Hollow, torch.empty(2, 3).T, torch.device("cpu"))
    assert (hollow.shape, hollow.stride()) == ((3, 2), (1, 3)) and hollow.relu().item()


def test_a_size_keeps_its_own_symbol_and_a_test_for_one_is_a_guard():
    class Branches(nn.Module):
        def forward(self, x, y):
            return x + y if x.shape[0] != 1 else x

    free = {0: torch.export.Dim.AUTO}
    with private.size_oblivious():
        program = torch.export.export(
            Branches(), (torch.ones(3), torch.ones(3)), dynamic_shapes=(free, free), strict=False
        )
    sizes = [node.meta["val"].shape[0] for node in program.graph.find_nodes(op="placeholder")]
    assert all(private.first_symbol(size).is_Symbol for size in sizes)
    assert any(", 1)" in str(guard.expr) for guard in sizes[0].node.shape_env.guards)
