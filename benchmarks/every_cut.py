"""AlexNet, ResNet-18 and Inception-v3 at every cut, over HTTP, through both kinds of client.

AlexNet and Inception-v3 have seeded random weights. Hooks run eager PyTorch and fetched layers ONNX Runtime,
so the walker is checked apart, in this process.
"""

from __future__ import annotations

import sys
from pathlib import Path

import torch

from benchmarks.coverage import same
from benchmarks.rig import GRID_MODELS, bundle_for, photos, verdict
from cutline.models.sources import load_model
from cutline.server_process import ServerProcess
from dag.bundle.reader import Bundle
from dag.engines.backend import open_backend
from edge_client.api import open_device, patient_options, split_on
from shared.options import ClientOptions


@torch.no_grad()
def check(spec: str, folder: Path) -> bool:
    random_weights = spec.startswith("torchvision")
    bundle, model = (
        Bundle(bundle_for(spec, random_weights)),
        load_model(spec, random_weights=random_weights).model,
    )
    (x,) = photos(folder, bundle.folder, 1)
    expected, walker = model(x), open_backend(bundle, "walker")
    _resident = walker.part(bundle.inputs, bundle.graph.outputs)  # keeps the layers loaded between cuts
    outcomes: dict[str, list[bool]] = {"walker": [], "onnx": [], "hooks": []}
    with (
        ServerProcess(bundle.folder) as server,
        open_device(server.url, bundle.name, None, ClientOptions.of()) as fetched,
        open_device(server.url, bundle.name, model, ClientOptions.of()) as hooked,
    ):
        for cut in map(bundle.cut, bundle.cuts):
            made = walker.part(bundle.inputs, cut.head_values)([x], [x.shape])
            (scores,) = made if cut.local else walker.part(cut.crossing, cut.returned)(made, [x.shape])
            outcomes["walker"].append(same(scores, expected))
            for device in (one for one in (fetched, hooked) if cut.name in one.runner.cuts):
                with split_on(device, patient_options(cut=cut.name, codec="raw")) as split:
                    result = split.run(x)
                outcomes[device.runner.engine].append(
                    same(result.output, expected) and result.ran_locally == cut.local
                )
    figure = ", ".join(f"{engine} {sum(results)} of {len(results)}" for engine, results in outcomes.items())
    return verdict(
        f"{spec} matches at every cut", figure, all(results and all(results) for results in outcomes.values())
    )


def main() -> None:
    specs = ("torchvision:alexnet", GRID_MODELS["ResNet-18"], "torchvision:inception_v3")
    outcomes = [check(spec, Path(sys.argv[1])) for spec in specs]
    sys.exit(not all(outcomes))


if __name__ == "__main__":
    main()
