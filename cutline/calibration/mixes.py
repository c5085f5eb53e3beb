"""Lists the mixes of a codec and two precisions that are worth trying at a cut, and runs a sample through them."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import zip_longest
from typing import Any, NamedTuple

import torch

from dag.bundle.reader import Bundle
from dag.engines.backend import Backend, Part, open_backend
from dag.engines.trust import answer_of
from dag.graph.cuts import Cut
from dag.graph.nodes import INPUT, OUTPUT
from dag.graph.structure import unflatten
from dag.pytorch.tensors import decode_tensors, moved, to_array
from shared import codecs
from shared.calibration import FLOAT16, FLOAT32, INT7, INT8, Calibration, Precisions
from shared.codecs import CODECS, FITTED, RATES, RAW, Codec, Fitted
from shared.codecs.records import DECODER, Record
from shared.codecs.transforms import Transform

# The lossy codecs to try in float32, and those to try at a lower precision, whose noise would hide a fine codec's gain.
# The fitted codec is "ahead" where its finest rate sends less than jpeg90 or q5, and then it beats every level.
_IMAGE_CODECS = {
    "unfitted": ("jpeg100 jpeg99 jpeg98 jpeg97 jpeg95 jpeg90 jpeg75", "jpeg98 jpeg95 jpeg90 jpeg75"),
    "close": ("jpeg98 fitted1 fitted2 fitted3", "jpeg95 jpeg90 fitted3"),
    "ahead": ("jpeg98 fitted1 fitted2 fitted3", "fitted1 fitted2 fitted3"),
}
_FEATURE_CODECS = {
    "unfitted": ("float16 q8 q6 q5 q4 q3 q2", "q6 q4 q3 q2"),
    "close": ("float16 q8 q5 q4 q3 q2 fitted1", "q4 q3 q2"),
    "ahead": ("q8 fitted1 fitted2 fitted3", "fitted2 fitted3"),
}
# A lower precision adds little to these codecs' noise, so at an inner cut its figures stand for float32's too.
COARSEST_CODECS = ("q4", "q3", "q2", "fitted2", "fitted3", "fitted4")

Leaves = Sequence[torch.Tensor]
Mix = tuple[Codec, Precisions]
Outcome = tuple[Any, int, int]  # the result, and the bytes sent and returned
Halves = tuple[Transform, Transform]  # the fitted codec's encoder and decoder
Fits = tuple[Halves | None, ...]  # for each value that crosses a cut


def over_the_wire(values: Sequence[Any], codec: Codec, fits: Fits = ()) -> tuple[list[Any], int]:
    """Returns the values as the server receives them, and their size on the link."""
    records = []
    for value, halves in zip_longest(values, fits):
        encoder, decoder = halves or (None, None)
        own = codec.using(encoder) if isinstance(codec, Fitted) else codec
        records.append(codecs.encode(to_array(value), own) | {DECODER: decoder})
    return _received(records)


def _received(records: list[Record]) -> tuple[list[Any], int]:
    return decode_tensors(records, 2**40), sum(map(codecs.encoded_bytes, records))


class Sides(NamedTuple):
    """The device's and the server's part at one cut, by precision."""

    bundle: Bundle
    cut: Cut
    heads: dict[str, Part]
    tails: dict[str, Part]

    def runner(self, leaves: Leaves) -> Callable[..., Outcome]:
        """Returns a function that runs this sample through a mix. It computes each head and each message once."""
        cut, shapes = self.cut, [leaf.shape for leaf in leaves]

        @cache
        def made(precision: str) -> dict[Any, Any]:
            return dict(
                zip(cut.head_values, moved(self.heads[precision](leaves, shapes), "cpu"), strict=True)
            )

        @cache
        def sent(precision: str, codec: Codec, fits: Fits) -> tuple[list[Any], int]:
            return over_the_wire([made(precision)[value] for value in cut.crossing], codec, fits)

        def run(mix: Mix, fits: Fits = (), reply_codec: Codec | None = None) -> Outcome:
            codec, (device, server) = mix
            received, sent_bytes = sent(device, codec, fits)
            reply = map(to_array, self.tails[server](received, shapes))
            returned, reply_bytes = _received(
                [codecs.encode_reply(one, reply_codec or codec) for one in reply]
            )
            values = made(device) | dict(zip(cut.returned, returned, strict=True))
            outputs = [values[value] for value in self.bundle.graph.outputs]
            return unflatten(self.bundle.manifest.signature.result, outputs), sent_bytes, reply_bytes

        return run


class Drafters:
    """Holds the exact backend and a backend for each lower precision. They store their calibration data in `found`."""

    def __init__(self, backend: Backend, samples: Sequence[Leaves], served_at: str) -> None:
        bundle, self.exact, self._served_at = backend.bundle, copy.copy(backend), served_at
        self.found = Calibration(
            fingerprint=bundle.fingerprint, metric="none", samples=len(samples), trials=[]
        )
        on_cpu = open_backend(bundle, "auto", "cpu", self.found)
        on_gpu = [
            one.with_calibration(self.found) for one in (backend, *backend.peers) if one.device != "cpu"
        ]
        self._drafters = {
            precision: one
            for one in (on_cpu, *on_cpu.peers, *on_gpu)
            for precision in one.calibrate(samples)
            if precision != served_at or one in on_gpu
        }
        # Inner cuts are tried only at the precision that is quickest on a machine like this one.
        quickest = [
            precision
            for precision in (INT7, INT8)
            if (one := self._drafters.get(precision)) and precision in one.draft_precisions
        ]
        self._inner = (quickest[:1] or list(self._drafters)[:1]) + [FLOAT16] * bool(on_gpu)
        # A sample on each core is quicker than all cores on each sample, and the codecs then run in parallel too.
        self.workers = backend.threads if backend.compiles else 1
        for one in {self.exact, *self._drafters.values()}:
            one.threads //= self.workers

    def sides(self, cut: Cut) -> Sides:
        """Makes the cut's parts at each precision that really runs there."""
        bundle, shapes = self.exact.bundle, [leaf.shape for leaf in self.exact.bundle.example_inputs()]
        heads = {FLOAT32: self.exact.part(bundle.inputs, cut.head_values)}
        served_at = dict.fromkeys([FLOAT32, FLOAT32 if cut.local else self._served_at])
        tails = {precision: self.exact.part(cut.crossing, cut.returned, precision) for precision in served_at}
        for precision, backend in self._drafters.items():
            if cut.key not in (INPUT, OUTPUT) and precision not in self._inner:
                continue
            head = backend.part(bundle.inputs, cut.head_values, precision)
            tail = backend.part(cut.crossing, cut.returned, precision)
            if head.engine_for(shapes).precision == precision:
                heads[precision] = head
                self.found.answers.setdefault(precision, {})[cut.key] = answer_of(
                    bundle, heads[FLOAT32], head
                )
            if tail.engine_for(shapes).precision == precision:
                tails[precision] = tail
        return Sides(bundle, cut, heads, tails)

    def mixes(self, sides: Sides, fits: Fits, leaves: Leaves, named: Sequence[Codec]) -> Iterator[Mix]:
        """Yields the mixes to try. A precision that both ends have is tried only at both."""
        fine, coarse = ([], []) if sides.cut.local else _lossy_codecs(sides, fits, leaves, named)
        both = (sides.heads.keys() & sides.tails.keys()) - {FLOAT32}
        for precisions in (Precisions(device, server) for device in sides.heads for server in sides.tails):
            if both & {*precisions} and FLOAT32 in precisions:
                continue
            given = COARSEST_CODECS if both and precisions == Precisions() else ()
            yield from [(RAW, precisions)] * (precisions != Precisions())
            names = coarse if self._drafters.keys() & {*precisions} else fine
            yield from ((CODECS[name], precisions) for name in names if name not in given)


def _lossy_codecs(sides: Sides, fits: Fits, leaves: Leaves, named: Sequence[Codec]) -> list[list[str]]:
    """Returns the codecs to try in float32, and those to try at a lower precision, judging by one sample."""
    crossing = sides.heads[FLOAT32](leaves, [leaf.shape for leaf in leaves])[: len(sides.cut.crossing)]
    is_image = all(codecs.encode(to_array(leaf), codecs.PIXELS).get("codec") == "pixels" for leaf in crossing)
    table, rival = (_IMAGE_CODECS, CODECS["jpeg90"]) if is_image else (_FEATURE_CODECS, CODECS["q5"])
    ours, theirs = (over_the_wire(crossing, one, fits)[1] for one in (RATES[0], rival))
    usual = table["unfitted" if not fits else "ahead" if ours < theirs else "close"]
    also = [
        one.name
        for one in named
        if not (
            one.exact or one is FITTED or (one.for_images and not is_image) or (one in RATES and not fits)
        )
    ]
    return [list(dict.fromkeys([*names.split(), *also])) for names in usual]
