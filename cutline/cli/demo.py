from __future__ import annotations

import os
import tempfile
from pathlib import Path

from cutline.cli import show
from shared.errors import require
from shared.options import LINKS, Connection

_SPEC, _NAME, _INNER_CUT = "timm:resnet18.a1_in1k", "resnet18", "layer2"


def demo() -> None:
    """Split pretrained ResNet-18 between two processes on this machine, and classify a photo."""
    for module in ("onnxscript", "fastapi", "timm"):
        require(module, "all")
    import cutline
    from cutline.answers import top_classes
    from cutline.files.photos import photo_tensor, read_photo
    from cutline.models.example import PHOTO
    from cutline.models.sources import load_model
    from cutline.server_process import ServerProcess
    from edge_client.api import ask_plan

    say = show.out.print
    say(f"1. Preparing {_SPEC} (a 47 MB download, the first time) ...")
    source = load_model(_SPEC)
    assert source.preprocess is not None
    photo = photo_tensor(source.preprocess, read_photo(PHOTO))
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["CUTLINE_HOME"] = scratch  # so that the demo leaves nothing behind
        bundle = cutline.prepare(
            source.model, (photo,), Path(scratch, _NAME), preprocess=source.preprocess, labels=source.labels
        )
        say(f"   {len(bundle.graph.layers)} layers, checked against the original.")

        def classify(how: str, url: str, **options: object) -> None:
            with cutline.connect(url, _NAME, **options) as split:  # type: ignore[arg-type]
                result = split.run(photo)
            (best,) = top_classes(result.output[0], source.labels, 1)
            engines = ", ".join(
                f"{engine} on the {side}" for side, engine in result.engines.items() if engine
            )
            say(f"   {PHOTO.name}: {best['label']} ({best['score']:.0%})", style="bold")
            say(
                f"   {how} {result.cut}: {engines}; {result.bytes_sent / 1e3:.0f} kB sent, {result.timings['total']:.0f} ms"
            )

        say("2. At an inner cut: hooks on the model, msgpack over HTTP, then the server's .pkl layers ...")
        with ServerProcess(bundle.folder, "--engine", "walker") as server:
            classify("cut at", server.url, model=source.model, cut=_INNER_CUT, codec="raw", fallback=False)
        say("3. At the planner's choice, with the fastest engines ...")
        with ServerProcess(bundle.folder) as server:
            classify("it chose", server.url)
            rows = []
            for name, link in LINKS.items():
                queries = ({"link": name, "max_memory_mb": limit} for limit in (None, 20))
                best, limited = (ask_plan(server.url, _NAME, Connection(), query) for query in queries)
                cells = (
                    f"{plan.cut} ({plan.codec}), {plan.predicted_ms.total:.0f} ms" for plan in (best, limited)
                )
                rows.append((name, f"{link.bandwidth_mbps:g}", *cells))
    say("4. The best cut per link, as predicted from both profiles:")
    say(show.table(("link", "Mbit/s", "best cut", "if the device has only 20 MB"), rows, left=4))
    say("The cut output is all on the device, and input all on the server. Here they are one machine, so the")
    say("server has no edge in speed. docs/two-machines.md sets up a real pair.")
