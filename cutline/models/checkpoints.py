"""Reads a checkpoint without running code from it, and fits its weights to a model."""

from __future__ import annotations

import pickle
import re
import warnings
from collections import OrderedDict
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import nn

from cutline.models.legacy_format import as_zip
from dag.pytorch import private
from shared.errors import BadInput, CutlineError, one_line, require

_NESTS = ("state_dict", "model_state_dict", "net", "model")
_AVERAGED = ("state_dict_ema", "model_ema")
_WRAPPERS = ("module", "_orig_mod")  # added by DataParallel and torch.compile, at any depth
_COUNTERS = ("num_batches_tracked", "total_ops", "total_params", "n_averaged")  # of batch norm, thop and EMA
_EXTRAS = (
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
    *("numpy.dtype", "numpy.ndarray", "argparse.Namespace", "types.SimpleNamespace"),
    *(f"{module}.{name}Path" for module in ("pathlib", "pathlib._local") for name in ("Posix", "Windows")),
    *("datetime.datetime", "datetime.timedelta", "builtins.dict", "builtins.list", "builtins.int"),
)


class _Skipped:
    """Stands in for the extras saved beside the weights, so that their own constructors never run."""

    def __init__(self, *args: object) -> None: ...

    def __setstate__(self, state: object) -> None: ...


def load_weights(model: nn.Module, path: Path, averaged: bool = False) -> None:
    """Fills every weight of `model` from the file, or raises. After an error the model is partly filled."""
    fill(model, read_state(model, path, averaged), path)


def read_state(model: nn.Module, path: Path, averaged: bool = False) -> dict[str, Any]:
    """Returns the file's weights under the model's own names."""
    return renamed(model, _unwrapped(model, saved_weights(path, averaged)), path)


def saved_weights(path: Path, averaged: bool = False) -> Mapping[str, Any]:
    """Returns the weights in a checkpoint. With `averaged`, it prefers their moving average to the last ones."""
    saved, nests = _read(path), _AVERAGED + _NESTS if averaged else _NESTS + _AVERAGED
    while isinstance(saved, Mapping):
        nest = next((key for key in nests if isinstance(saved.get(key), Mapping)), None)
        if nest is None:
            break
        saved = saved[nest]
    if not isinstance(saved, Mapping) or not any(map(torch.is_tensor, saved.values())):
        found = listed(list(map(str, saved))) if isinstance(saved, Mapping) else f"a {type(saved).__name__}"
        raise BadInput(
            f"{path} has no weights, bare or under {', '.join(_NESTS)}. It holds {found or 'nothing'}. "
            "Save model.state_dict() instead."
        )
    return saved


def _unwrapped(model: nn.Module, saved: Mapping[str, Any]) -> Mapping[str, Any]:
    """Removes a prefix that every key has and the model lacks. Lightning adds one, as it saves the model's holder."""
    keys = [_plain(str(key)) for key in saved]
    prefixes = {key.partition(".")[0] for key in keys}
    own = set(map(_plain, model.state_dict()))
    if len(prefixes) > 1 or own.intersection(keys) or own.isdisjoint(key.partition(".")[2] for key in keys):
        return saved
    return {key.partition(".")[2]: value for key, value in zip(keys, saved.values(), strict=True)}


def renamed(model: nn.Module, saved: Mapping[str, Any], path: Path) -> dict[str, Any]:
    """Returns saved weights under the model's own names, with pruning masks applied."""
    own = model.state_dict()
    names = {_plain(name): name for name in own}
    state: Any = OrderedDict()
    for key, value in saved.items():
        name = str(key)
        if name not in own and not torch.is_tensor(value):
            continue
        if name.endswith("_orig") and _plain(name) not in names:
            name = name.removesuffix("_orig")
            if (mask := saved.get(f"{name}_mask")) is None or mask.shape != value.shape:
                raise BadInput(
                    f"{path} has {key} but no {name}_mask of that shape. Save the checkpoint again."
                )
            value = value * mask
        elif name.endswith("_mask") and f"{name[:-5]}_orig" in saved and _plain(name) not in names:
            continue
        state[name if name in own else names.get(_plain(name), _plain(name))] = value

    # Modules upgrade old layouts by these version numbers, and MNASNet refuses to load without them.
    if versions := private.layout_versions(saved):
        private.set_layout_versions(state, {_plain(name): version for name, version in versions.items()})
    elif own.keys() <= state.keys():
        private.set_layout_versions(state, private.layout_versions(own))
    return state


def misshapen(model: nn.Module, state: Mapping[str, Any]) -> dict[str, tuple[torch.Size, torch.Size]]:
    """Returns the shape in `state` and the shape in the model, for each weight where they differ."""
    return {
        name: (state[name].shape, own.shape)
        for name, own in model.state_dict(keep_vars=True).items()
        if torch.is_tensor(state.get(name))
        and not nn.parameter.is_lazy(own)
        and state[name].shape != own.shape
    }


def fill(model: nn.Module, state: dict[str, Any], path: Path) -> None:
    """Loads `state` into the model, and raises if any weight is missing, misshapen or left over."""
    wrong = misshapen(model, state)
    for name in wrong:
        del state[name]
    try:
        missing, unexpected = model.load_state_dict(state, strict=False)
    except (RuntimeError, ValueError) as error:
        cause = " ".join(str(error).split())[:400]
        raise BadInput(
            f"{path} does not fit the model ({cause}). Check that it is of this architecture."
        ) from error
    own = model.state_dict(keep_vars=True)
    filled = {id(own[name]) for name in own.keys() - missing}  # safetensors stores a tied weight once
    buffers = dict(model.named_buffers())  # those that are not persistent are rebuilt by the model
    check_fit(
        path,
        missing=[name for name in missing if name not in wrong and id(own.get(name)) not in filled],
        unexpected=[name for name in unexpected if name not in buffers],
        wrong=wrong,
    )


def check_fit(
    path: Path,
    *,
    missing: Collection[str],
    unexpected: Collection[str],
    wrong: Mapping[str, tuple[torch.Size, torch.Size]],
) -> None:
    """Raises an error that lists the weights that do not fit, if there are any."""
    missing = [name for name in missing if not name.endswith(_COUNTERS)]
    unexpected = [name for name in unexpected if not name.endswith(_COUNTERS)]
    shapes = [f"{name} is {tuple(got)}, not {tuple(want)}" for name, (got, want) in wrong.items()]
    kinds = {"missing": missing, "misshapen": shapes, "unexpected": unexpected}
    faults = [f"{len(names)} {kind} ({listed(names)})" for kind, names in kinds.items() if names]
    if not faults:
        return
    advice = "Check that it was saved from this architecture."
    if not missing and not unexpected and all(a and b and a[1:] == b[1:] for a, b in wrong.values()):
        counts = sorted({got[0] for got, _ in wrong.values()})
        # A detector's heads hold a multiple of the class count, which their shapes alone do not give.
        count = counts[0] if all(len(got) <= 2 for got, _ in wrong.values()) or len(counts) == 1 else "N"
        advice = (
            f"If it was trained for another number of classes, the model must have as many: --num-classes {count} "
            "for a published model, or that number in your own code."
        )
    raise BadInput(f"The weights in {path} do not fit the model: {'; '.join(faults)}. {advice}")


def listed(names: Collection[str]) -> str:
    return ", ".join(list(names)[:6]) + (", ..." if len(names) > 6 else "")


def _plain(name: str) -> str:
    name = re.sub(r"(denselayer\d+\.(?:norm|conv))\.([12])\.", r"\1\2.", name)  # as DenseNet is published
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def _skipping_extras() -> AbstractContextManager[object]:
    if torch.__version__ < "2.6":  # cannot allow one class under another's name
        return nullcontext()
    stand_ins: list[Any] = [(_Skipped, name) for name in _EXTRAS]
    return torch.serialization.safe_globals([*stand_ins, (lambda *_: {}, "collections.defaultdict")])


def _read(path: Path) -> Any:
    try:
        with path.open("rb") as file, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            if path.suffix.lower() == ".safetensors":
                return require("safetensors.torch", "models").load_file(path)
            with _skipping_extras():
                # Python 2 wrote NumPy's raw bytes as text.
                return torch.load(as_zip(file), map_location="cpu", weights_only=True, encoding="latin1")
    except CutlineError:
        raise
    except OSError as error:
        raise BadInput(
            f"Cannot read the weights {path}: {error.strerror or error}. Check the file."
        ) from error
    except Exception as error:
        if isinstance(error, pickle.UnpicklingError) and (found := re.search(r"GLOBAL (\S+)", str(error))):
            raise BadInput(
                f"{path} holds a pickled {found[1]}, and loading that could run code. "
                "Save the weights alone: torch.save(model.state_dict(), FILE)."
            ) from error
        cause = "" if isinstance(error, pickle.UnpicklingError) else f" ({one_line(error).split('. ')[0]})"
        raise BadInput(
            f"{path} is damaged, or is not a PyTorch or safetensors checkpoint{cause}. "
            "Copy it again, or save it with torch.save(model.state_dict(), FILE)."
        ) from error
