"""A profile as a table that holds all that planning needs, so that neither machine has to be there."""

from __future__ import annotations

from typing import Any

from pydantic import BaseModel, TypeAdapter

from dag.bundle.reader import Bundle
from dag.graph.cuts import cut_names
from dag.graph.nodes import INPUT, OUTPUT
from dag.planning.costs import bundle_costs
from dag.tables.sheet import as_cell, as_csv
from shared.messages import CodecSpeed, Profile
from shared.options import NonNegative

FORMAT_VERSION = 1
UNMEASURED = "unmeasured"  # a word, so that a cell that was cleared by accident is an error
_TIMES = ("time_ms", "median_ms", "spread_ms", "load_ms")


class Output(BaseModel):
    """One of a layer's outputs. The column `outputs` lists them where the other columns would lump them together."""

    size_bytes: NonNegative
    packed_bytes: dict[str, NonNegative]
    exposes_input: bool
    leaked: list[str]  # the inputs that it does not hide
    users: list[str]  # the layers that read it
    name: str = ""  # only an input has one


OUTPUTS = TypeAdapter(list[Output])


def _outputs_cell(bundle: Bundle, layer: str) -> str:
    """Returns the layer's outputs as JSON, or nothing if it has one and the model has one input."""
    infos, names = bundle.manifest.nodes[layer].outputs, bundle.manifest.signature.names
    outputs = [
        Output(
            **info.model_dump(include=set(Output.model_fields)),
            leaked=info.leaked,
            users=bundle.graph.consumers.get((layer, index), []),
            name=names[index] if layer == INPUT and index < len(names) else "",
        )
        for index, info in enumerate(infos)
    ]
    return OUTPUTS.dump_json(outputs, exclude_defaults=True).decode() * (len(infos) > 1 or len(names) > 1)


def profile_csv(profile: Profile, bundle: Bundle) -> str:
    """Returns a row for each layer, after one for `input` that also has the codecs' speeds and a request's own cost."""
    graph, offered = bundle.graph, bundle_costs(bundle, profile).offered
    measured = {
        one.name: one.model_dump(include=set(_TIMES), exclude=None if one.load_ms else {"load_ms"})
        for one in profile.layers
    }
    measured[INPUT] = dict.fromkeys(_TIMES, 0)
    cut_after = dict(zip([INPUT, *graph.layers], cut_names(graph), strict=False))
    allowed = set(offered or ())
    blocks: dict[str, list[str]] = {}
    for alias, layer in graph.aliases.items():
        blocks.setdefault(layer, []).append(as_cell(alias))

    rows: list[dict[str, Any]] = []
    for name in (node for node in graph.args if node != OUTPUT):
        node = bundle.manifest.nodes[name]
        packed = [{"zstd": info.size_bytes, **info.packed_bytes} for info in node.outputs]
        kinds = {codec for info in node.outputs for codec in info.packed_bytes}
        rows.append(
            {
                "layer": as_cell(name),
                **dict.fromkeys(_TIMES, UNMEASURED) | measured.get(name, {}),
                "output_bytes": sum(info.size_bytes for info in node.outputs),
                "weight_bytes": node.weight_bytes,
                **{
                    f"{codec}_bytes": sum(s.get(codec, s["zstd"]) for s in packed) if codec in kinds else ""
                    for codec in ("zstd", "pixels")
                },
                "exposes_input": int(any(info.exposes_input for info in node.outputs)),
                "can_cut": "any" if offered is None else int(cut_after.get(name) in allowed),
                "ends_blocks": " ".join(blocks.get(name, ())),
                "format_version": FORMAT_VERSION,
                "fingerprint": as_cell(profile.fingerprint),
                "engine": profile.engine,
                "device": profile.device,
                "threads": profile.threads,
                "edge": as_cell(profile.edge),
                "outputs": _outputs_cell(bundle, name),
            }
        )
        if bundle.manifest.is_measured:
            rows[-1]["leaks_input"] = int(any(info.leaked for info in node.outputs))
    rows[0]["call_ms"] = round(profile.call_ms, 6)
    for codec, speed in profile.codecs.items():
        rows[0] |= {
            as_cell(f"{codec}_{way}"): round(getattr(speed, way), 6) for way in CodecSpeed.model_fields
        }
    return as_csv(rows)
