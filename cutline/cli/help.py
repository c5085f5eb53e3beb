"""Gives every command's --help an example, and plain names for its values."""

from __future__ import annotations

import inspect
from typing import Any

from typer.core import TyperCommand, TyperGroup

_NAMES = {
    "FILE": "weights example labels csv plot report trace dag costs device_costs server_costs ca_file tls_cert tls_key",
    "DIR": "layers folder",
    "FILE|DIR": "out inputs data samples",
    "MBIT": "bandwidth_mbps downlink_mbps",
    "MS": "rtt_ms deadline_ms",
    "MB": "max_memory_mb max_queue_mb max_body_mb engine_cache_mb",
    "SECONDS": "keep_old_s",
    "WATTS": "power_w",
    "SHARE": "min_agreement min_score",
    "TIMES": "slowdown server_speedup",
    "N": "num_classes depth repeats top batch batch_size steps max_samples max_batch max_queue replicas cpus gpus fps",
    "RATE": "learning_rate",
    "N,C,H,W": "input_shape",
    "H[,W]": "size",
    "R,G,B": "mean std",
    "NAME": "edge engine device codec objective task dtype precision metric",
    "NAMES": "link cuts outputs may_send",
    "CUT": "earliest_cut",
}
_METAVARS = {name: metavar for metavar, names in _NAMES.items() for name in names.split()}


def _named(parameters: list[Any]) -> list[Any]:
    for parameter in parameters:
        name, is_flag = parameter.name or "", getattr(parameter, "is_flag", False)
        parameter.metavar = "" if is_flag else parameter.metavar or _METAVARS.get(name, name.upper())
        if parameter.param_type_name == "argument":  # typer would show Python's type beside it
            parameter.display_type_rich = lambda ctx: None
    return parameters


class Group(TyperGroup):
    def get_params(self, ctx: Any) -> list[Any]:
        return _named(super().get_params(ctx))


class Command(TyperCommand):
    """A command that shows what follows "Example:" in its docstring below its options, one example to a line."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        text, _, examples = inspect.cleandoc(self.help or "").partition("Example:")
        self.help, self.epilog = (
            text.strip(),
            "\n\n".join(["Example:", *map(str.strip, examples.strip().splitlines())]),
        )

    def get_params(self, ctx: Any) -> list[Any]:
        return _named(super().get_params(ctx))
