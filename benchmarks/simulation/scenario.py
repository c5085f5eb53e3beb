"""What is simulated: a model of two layers, its costs and its drafts, and how the machines and the link change."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from dag.graph.nodes import INPUT, OUTPUT, Graph
from dag.planning.costs import Costs, Machine, Payload
from shared.calibration import Calibration, Precisions, Threshold, Trial
from shared.errors import CutlineError
from shared.messages import CodecSpeed, Engine

Curve = Callable[[float], float]  # of the seconds since the start

GRAPH = Graph({INPUT: [], "a": [(INPUT, 0)], "b": [("a", 0)], OUTPUT: [("b", 0)]})
_INT8_SHARE, _DRAFT_BYTES_SHARE, ERROR = 0.4, 0.3, 0.1
MEAN_MARGIN, SLOWER_CPU = 4.0, 5
_CHECKS = [Threshold(0, 0, 4, 0.0125, 0.02), Threshold(0.15, 0.04, 0, 0.003, 0.006)]
_CHECKS += [Threshold(0.3, 0.07, 0, 0.001, 0.002), Threshold(1, 0.22, 0, 0, 0.0002)]


def steady(value: float) -> Curve:
    return lambda at_s: value


@dataclass
class Scenario:
    """A model, two machines and a link. The curves say how each changes, and a test may change them as it goes."""

    mbps: Curve
    rtt_ms: float = 10
    local_ms: float = 200  # as profiled
    server_ms: float = 40
    input_bytes: int = 70_000
    heat: Curve = field(default=steady(1))  # how many times slower the device is than its profile
    load: Curve = field(default=steady(1))  # and the server
    queue_ms: float = 0
    errors: Curve = field(default=steady(1))  # how many times the calibration's the drafts' errors are
    margin: float | None = None  # of every input; by default they vary as the samples' did
    is_visible: bool = True  # whether the inputs' traits change with the errors
    traits: Curve = field(default=steady(0))  # how far they have moved besides, in spreads
    level: float | None = None  # `min_agreement`
    frame_bytes: Callable[[int], float] | None = None  # for a video, each frame's packets
    making_s: float = 0  # what an engine costs the server
    cut: str | None = None
    codec: str = "auto"
    failure: Callable[[str], CutlineError | None] = lambda kind: (
        None
    )  # of a "call", "audit", "probe" or "warm"
    seed: int = 0

    def costs(self) -> Costs:
        def machine(whole_ms: float, cpu: float) -> Machine:
            shares = {"float32": 1} | ({"int8": _INT8_SHARE} if self.level else {})
            return Machine(
                {
                    Engine("onnx", one): dict.fromkeys("ab", share * whole_ms / 2)
                    for one, share in shares.items()
                },
                {"jpeg98": CodecSpeed(decode_ms_per_mb=cpu)},
            )

        def trial(cut: str, codec: str, sent_bytes: float, **precisions: str) -> Trial:
            figures = {
                "observed": 0.99,
                "agreement": 0.9875,
                "low": 0.98,
                "high": 1,
                "error": ERROR,
                "reply_bytes": 0,
            }
            return Trial(
                cut=cut,
                codec=codec,
                sent_bytes=round(sent_bytes),
                checks=_CHECKS,
                precisions=Precisions(**precisions),
                **figures,
            )

        trials = [trial(OUTPUT, "raw", 0, device="int8"), trial(INPUT, "raw", 0, server="int8")]
        trials += [trial(INPUT, "q4", _DRAFT_BYTES_SHARE * self.input_bytes, server="int8")]
        described = {"fingerprint": "", "metric": "top1", "samples": 400, "rows": 400, "scores": 0}
        calibration = Calibration(trials=trials, close_margin=1.15, traits=[(0, 1)], **described)
        payloads = {(INPUT, 0): Payload(self.input_bytes), ("a", 0): Payload(1e7), ("b", 0): Payload(40)}
        machines = machine(self.local_ms, SLOWER_CPU), machine(self.server_ms, 1)
        return Costs(
            GRAPH,
            *machines,
            payloads,
            {"a": 1e6, "b": 1e6},
            calibration=calibration if self.level else None,
            takes_photos=bool(self.frame_bytes),
        )
