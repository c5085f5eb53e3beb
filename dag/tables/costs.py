"""The planner's costs from a DAG file and tables: Cutline's own profiles, or pytorchtool's."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import ValidationError

from dag.bundle.manifest import CALIBRATION, DAG
from dag.bundle.reader import Bundle
from dag.graph.cuts import cut_names
from dag.graph.dagfile import DagFile, is_flatten, read_dag
from dag.graph.nodes import INPUT, OUTPUT, Graph, Value
from dag.planning.costs import Costs, Machine, Payload
from dag.tables.profiles import FORMAT_VERSION, OUTPUTS, UNMEASURED, Output
from dag.tables.sheet import Row, Sheet, from_cell
from shared.calibration import Calibration
from shared.codecs import CODECS
from shared.errors import BadInput, BadOption, WeightsMismatch, suggest
from shared.messages import CodecSpeed, Engine

_SIZE, _TIME = "Data Size(MB)", "Execute Time(ms)"
_LOCAL, _SERVER = "Execute Time Local(ms)", "Execute Time Server(ms)"
_HEADERS = ("time_ms", _TIME, _LOCAL, _SIZE)
_SUMMARY = re.compile(r"((grand|sub) ?)?(total|sum|mean|average)s?:?|合计|总计|", re.I)
_MIB = 2**20  # what pytorchtool calls MB


@dataclass
class _Side:
    """What one table says of one machine. pytorchtool's fill only the first three fields."""

    path: Path
    time_ms: dict[str, float] = field(default_factory=dict)
    payloads: dict[str, Payload] = field(default_factory=dict)
    weight_bytes: dict[str, float] = field(default_factory=dict)
    codecs: dict[str, CodecSpeed] = field(default_factory=dict)
    aliases: dict[str, str] = field(default_factory=dict)
    offered: list[str] | None = None
    fingerprint: str = ""
    edge: str = ""
    call_ms: float = 0
    leaks: dict[Value, list[str]] | None = None
    outputs: dict[str, list[Output]] = field(default_factory=dict)  # of the layers that list theirs


def read_costs(dag: Path, costs: Path | None, device_costs: Path | None, server_costs: Path | None) -> Costs:
    """Reads the costs from pytorchtool's table, which has both machines' times, or from a profile of each."""
    if costs and not device_costs and not server_costs:
        nodes, sheet = read_dag(dag), Sheet(costs, _HEADERS)
        if sheet.has("time_ms") or sheet.has(_TIME):
            raise BadOption(
                f"{costs} is one machine's profile. Give two, as --device-costs and --server-costs."
            )
        device, server = (_pytorchtool_side(sheet, nodes, column) for column in (_LOCAL, _SERVER))
    elif device_costs and server_costs and not costs:
        nodes = read_dag(dag)
        sheets = [Sheet(path, _HEADERS) for path in (device_costs, server_costs)]
        _check_same_weights(sheets)
        device, server = (_profile_side(sheet, nodes) for sheet in sheets)
        _check_same_sizes(device, server)
    else:
        raise BadOption(
            "--dag needs either --costs, or both --device-costs and --server-costs. Make those two with "
            "cutline profile DIR --csv FILE on each machine. To plan for this machine alone, run cutline plan DIR."
        )

    fuller = server if server.fingerprint and not device.fingerprint else device
    graph, payloads = _values(nodes.graph(), fuller)
    for layer in graph.layers:
        if layer not in server.time_ms:
            raise BadInput(
                f"{server.path} has no time for {layer!r}. Profile the server with no memory limit."
            )
    return Costs(
        graph,
        Machine({Engine(): graph.charged_to(device.time_ms)}, device.codecs, device.call_ms),
        Machine({Engine(): graph.charged_to(server.time_ms)}, server.codecs, server.call_ms),
        payloads,
        graph.charged_to(fuller.weight_bytes),
        _calibration_beside(dag, fuller.fingerprint),
        device.offered,
        dag.resolve().parent.name if dag.name == DAG else dag.stem,
        device.edge,
        input_names=[one.name for one in fuller.outputs.get(INPUT, ())],
        leaks=device.leaks or server.leaks,
    )


def _values(plain: Graph, side: _Side) -> tuple[Graph, dict[Value, Payload]]:
    """Returns the graph and the payloads, with each output that the table lists as a value of its own."""
    payloads = {(node, 0): payload for node, payload in side.payloads.items() if node not in side.outputs}
    for node, outputs in side.outputs.items():
        payloads |= {
            (node, index): Payload(one.size_bytes, one.packed_bytes, one.exposes_input)
            for index, one in enumerate(outputs)
            if one.users or node == INPUT
        }

    def read_by(user: str, node: str) -> list[Value]:
        if node not in side.outputs:
            return [(node, 0)]
        return [(node, index) for index, one in enumerate(side.outputs[node]) if user in one.users]

    args = {
        user: [value for node, _ in fed for value in read_by(user, node)] for user, fed in plain.args.items()
    }
    return Graph(args, side.aliases), payloads


def _calibration_beside(dag: Path, fingerprint: str) -> Calibration | None:
    """Returns the calibration in the DAG file's folder, if it is for the same weights as the tables."""
    found = Bundle(dag.parent).calibration() if fingerprint and (dag.parent / CALIBRATION).exists() else None
    return found if found and found.fingerprint == fingerprint else None


def _check_same_weights(sheets: list[Sheet]) -> None:
    ours = [sheet for sheet in sheets if sheet.has("time_ms")]
    if len({sheet.text(row, "fingerprint").lower() for sheet in ours for row in sheet.rows} - {""}) > 1:
        raise WeightsMismatch(
            f"{' and '.join(str(sheet.path) for sheet in ours)} were measured on different weights: their "
            "fingerprints differ. Run cutline profile --csv on the same bundle on both machines."
        )


def _check_same_sizes(device: _Side, server: _Side) -> None:
    for node, payload in device.payloads.items():
        sizes = payload.size_bytes, server.payloads[node].size_bytes
        if not math.isclose(*sizes, rel_tol=0.02, abs_tol=0.005 * _MIB):  # MiB may be rounded to two decimals
            raise BadInput(
                f"{node!r} makes {sizes[0]:.0f} bytes in {device.path} and {sizes[1]:.0f} in {server.path}. "
                "Profile the same model and input size on both machines."
            )


def _profile_side(sheet: Sheet, dag: DagFile) -> _Side:
    if sheet.has("time_ms"):
        return _own_side(sheet, dag)
    if sheet.has(_LOCAL):
        raise BadOption(f"{sheet.path} holds both machines' times. Give it alone, as --costs.")
    timed = [row for row in sheet.rows if sheet.text(row, _TIME) and INPUT not in row.cells]
    if not timed and sheet.has("Model Loading Time(ms)"):
        raise BadInput(
            f"{sheet.path} has three values under four headers, as pytorchtool's last release writes, "
            "so its columns are shifted. Move each layer's last two values one column to the right, "
            "or measure again with cutline profile."
        )
    return _pytorchtool_side(sheet, dag, _TIME)


def _rows_by_node(sheet: Sheet, dag: DagFile, time: str) -> dict[str, Row]:
    """Finds each node's row, which only a flatten may lack. It skips notes, totals and layers that never ran."""
    nodes = [node for node in dag.predecessors if node != OUTPUT]
    if sheet.has("layer"):
        column = sheet.column("layer")
    else:  # pytorchtool's column of names has no header
        starts = (i for row in sheet.rows for i, cell in enumerate(row.cells) if cell.lower() == INPUT)
        column = next(starts, 0)
    rows: dict[str, Row] = {}
    for row in sheet.rows:
        name = from_cell("".join(row.cells[column : column + 1]))
        name = INPUT if name.lower() == INPUT and name not in dag.predecessors else name
        if name in rows and rows[name].cells != row.cells:
            raise BadInput(
                f"{sheet.path}, lines {rows[name].line} and {row.line}: two rows for {name!r}. "
                "Remove one or, if a spreadsheet took a name such as 1.10 for a number, restore it."
            )
        if name in dag.predecessors:
            rows[name] = row
        elif sheet.text(row, time) and not _SUMMARY.fullmatch(name):
            raise BadInput(
                f"{sheet.path}, line {row.line}: {dag.path} has no layer {name[:80]!r}. Use the DAG of the "
                f"same model, or remove the row. {suggest(name, nodes)}"
            )
    missing = [node for node in nodes if node not in rows and (time == "time_ms" or not is_flatten(node))]
    if missing:
        more = f" and {len(missing) - 5} more" if len(missing) > 5 else ""
        raise BadInput(
            f"{sheet.path} has no row for {', '.join(map(repr, missing[:5]))}{more}, which {dag.path} names. "
            "Add what is missing, or use the DAG of the same model."
        )
    return rows


def _pytorchtool_side(sheet: Sheet, dag: DagFile, time: str) -> _Side:
    dag.check_connected()
    rows, side = _rows_by_node(sheet, dag, time), _Side(sheet.path)
    for node, before in dag.predecessors.items():
        source = side.payloads[before[0]] if before else Payload(0, exposes_input=True)
        exposes = source.exposes_input and (node == INPUT or is_flatten(node))
        if node in rows:
            side.time_ms[node] = 0 if node == INPUT else sheet.number(rows[node], time)
            side.payloads[node] = Payload(sheet.number(rows[node], _SIZE) * _MIB, exposes_input=exposes)
        elif node != OUTPUT:
            side.time_ms[node], side.payloads[node] = 0, source
    return side


def _own_side(sheet: Sheet, dag: DagFile) -> _Side:
    """Reads a table that cutline profile --csv wrote."""
    versioned = next((row for row in sheet.rows if sheet.text(row, "format_version")), None)
    if versioned and (version := sheet.number(versioned, "format_version")) > FORMAT_VERSION:
        raise BadInput(f"{sheet.path} has the newer table format {version:g}. Upgrade Cutline.")
    rows, side = _rows_by_node(sheet, dag, "time_ms"), _Side(sheet.path)
    for node, row in rows.items():
        if sheet.text(row, "time_ms").lower() != UNMEASURED:
            side.time_ms[node] = sheet.number(row, "time_ms")
        packed = {
            c: sheet.number(row, f"{c}_bytes") for c in ("zstd", "pixels") if sheet.text(row, f"{c}_bytes")
        }
        side.payloads[node] = Payload(
            sheet.number(row, "output_bytes"), packed, sheet.flag(row, "exposes_input")
        )
        side.weight_bytes[node] = sheet.number(row, "weight_bytes")
        side.aliases |= {from_cell(alias): node for alias in sheet.text(row, "ends_blocks").split()}
        if sheet.has("outputs") and (listed := sheet.text(row, "outputs")):
            try:
                side.outputs[node] = OUTPUTS.validate_json(listed)
            except ValidationError:
                raise BadInput(
                    f"{sheet.path}, line {row.line}: its outputs are damaged. Run cutline profile --csv again."
                ) from None
    if sheet.has("leaks_input"):
        side.leaks = {(node, 0): [INPUT] * sheet.flag(row, "leaks_input") for node, row in rows.items()}
        side.leaks |= {
            (node, i): one.leaked for node, own in side.outputs.items() for i, one in enumerate(own)
        }
    first = rows[INPUT]
    side.fingerprint, side.edge = (from_cell(sheet.text(first, column)) for column in ("fingerprint", "edge"))
    side.call_ms = sheet.number(first, "call_ms") if sheet.has("call_ms") else 0
    for codec in {codec.timed_as for codec in CODECS.values()}:
        if sheet.has(f"{codec}_encode_ms_per_mb"):
            speeds = {way: sheet.number(first, f"{codec}_{way}") for way in CodecSpeed.model_fields}
            side.codecs[codec] = CodecSpeed(**speeds)
    if sheet.text(first, "can_cut").lower() != "any":
        graph = dag.graph()
        ends = zip([INPUT, *graph.layers] if graph.layers else [INPUT, INPUT], cut_names(graph), strict=True)
        side.offered = [cut for node, cut in ends if sheet.flag(rows[node], "can_cut")]
    return side
