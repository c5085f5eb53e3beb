"""A device that has a GPU of its own, as a Jetson does."""

import pytest
import torch

import cutline
from cutline.server_process import ServerProcess
from tests import zoo

pytestmark = zoo.needs_gpu


@pytest.mark.parametrize("hooks", [False, True], ids=["fetched", "hooks"])
@torch.no_grad()
def test_every_cut_matches_and_the_answer_stays_on_the_gpu(server, hooks):
    model, image = zoo.tiny_model().cuda(), zoo.image(batch=2).cuda()
    own = model if hooks else None
    with cutline.connect(server.url, "tiny", own) as split:
        cuts = split.cuts
        zoo.assert_same(list(split.stream([image] * 5)), [model(image)] * 5)
    for cut in cuts:
        with cutline.connect(server.url, "tiny", own, cut=cut, codec="zstd", fallback=False) as split:
            result = split.run(image)
        zoo.assert_same(result.output, model(image))
        assert result.ran_locally == (cut == "output")


@pytest.mark.parametrize("hooks", [False, True], ids=["fetched", "hooks"])
@torch.no_grad()
def test_a_bundle_made_on_cuda_runs_on_a_cpu_and_the_gpu_finishes_without_it(tmp_path, hooks):
    model, image = zoo.tiny_model().cuda(), zoo.image().cuda()
    bundle = cutline.prepare(model, (image,), tmp_path / "made")
    with (
        ServerProcess(bundle.folder, "--device", "cpu") as server,
        cutline.connect(server.url, "made", model if hooks else None, cut="block", codec="raw") as split,
    ):
        served = split.run(image)
        server.close()
        alone = split.run(image)
    assert (served.ran_locally, alone.ran_locally) == (False, True)
    zoo.assert_same([served.output, alone.output], [model(image)] * 2)


def test_a_profile_on_cuda_times_every_layer(cli, tiny, tmp_path):
    assert cli("profile", tiny.folder, "--device", "cuda", "--csv", tmp_path / "gpu.csv").returncode == 0
    assert cli("profile", tiny.folder, "--device", "cpu", "--csv", tmp_path / "cpu.csv").returncode == 0
    costs = ("--device-costs", tmp_path / "cpu.csv", "--server-costs", tmp_path / "gpu.csv")
    planned = cli("plan", "--dag", tiny.folder / "dag", *costs, "--link", "3g", "--json")
    assert '"cut": "output"' in planned.stdout
