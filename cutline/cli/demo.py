"""The `demo` command, which splits a pretrained model between two processes."""

from __future__ import annotations

import os
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from cutline.cli import show
from shared.errors import require

_SPEC, _NAME, _INNER_CUT = "timm:resnet18.a1_in1k", "resnet18", "layer2"
_SLOW_DEVICE_MS = 400  # for the whole model
_CASES: dict[str, dict[str, Any]] = {
    "3G": {"link": "3g"},
    "Wi-Fi": {"link": "wifi"},
    "Wi-Fi, and the photo must stay on the device": {"link": "wifi", "keep_input": True},
}


def demo() -> None:
    """Split pretrained ResNet-18 between two processes on this machine, and classify a photo.

    Example:
        cutline demo
    """
    for module in ("onnxscript", "fastapi", "timm"):
        require(module, "all")
    import cutline
    from cutline.files.inputs import PHOTO
    from cutline.models.sources import load_model
    from cutline.server_process import ServerProcess
    from dag.tasks.answers import read_answer
    from dag.values import to_tensor
    from shared.media.photos import photo_array

    say = show.out.print
    say(f"1. Preparing {_SPEC} (a 47 MB download, the first time) ...")
    source = load_model(_SPEC)
    assert source.preprocess is not None
    photo = to_tensor(photo_array(source.preprocess, PHOTO))
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["CUTLINE_HOME"] = scratch  # so that the demo leaves nothing behind
        bundle = cutline.prepare(
            source.model, (photo,), Path(scratch, _NAME), preprocess=source.preprocess, labels=source.labels
        )
        say(f"   {len(bundle.graph.layers)} layers, checked against the original.")

        def classify(how: str, url: str, **options: object) -> None:
            with cutline.connect(url, _NAME, **options) as split:  # type: ignore[arg-type]
                result = split.run(photo)
            (best,) = read_answer(result.output, bundle.manifest.meaning, top=1).top
            engines = ", ".join(
                f"{engine} on the {side}" for side, engine in result.engines.items() if engine
            )
            say(f"   {PHOTO.name}: {best.label} ({best.score:.0%})", style="bold")
            say(
                f"   {how} {result.cut}: {engines}; {result.bytes_sent / 1e3:.0f} kB sent, {result.timings['total']:.0f} ms"
            )

        say("2. At an inner cut: hooks on the model, msgpack over HTTP, then the server's .pkl layers ...")
        with ServerProcess(bundle.folder, "--engine", "walker") as server:
            classify("cut at", server.url, model=source.model, cut=_INNER_CUT, codec="raw", fallback=False)
        say("3. At the planner's choice, with the fastest engines ...")
        with ServerProcess(bundle.folder) as server:
            classify("it chose", server.url)
            _show_slow_device(server.url)


def _show_slow_device(url: str) -> None:
    """Prints the best plans for a slower device, since a server on the same machine is no faster than this one."""
    from cutline._studies import plan

    ask = partial(plan, _NAME, server=url)
    slowdown = max(round(_SLOW_DEVICE_MS / ask(link="lan", cut="output").verdicts[0].time_ms), 1)
    rows = []
    for case, options in _CASES.items():
        (verdict,) = ask(**options, slowdown=slowdown).verdicts
        times = (verdict.time_ms, verdict.local_ms, verdict.remote_ms)
        rows.append((case, verdict.plan, *("not allowed" if ms is None else f"{ms:.0f}" for ms in times)))
    show.out.print(
        f"4. For an emulated device, {slowdown} times slower than this machine, as predicted from the profiles:"
    )
    show.out.print(
        show.table(("link", "best plan", "ms", "all on the device", "all on the server"), rows, left=2)
    )
    show.out.print(
        "cutline bench MODEL --slowdown N measures this for your own model. docs/guides/two-machines.md sets up a real pair."
    )
