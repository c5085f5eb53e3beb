"""Loads `file.py:factory`, a function in the user's own file that takes no arguments and returns a module."""

from __future__ import annotations

import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

from torch import nn

from cutline.models.checkpoints import load_weights
from cutline.models.request import Request, Source
from shared.errors import BadInput, BadOption, UnknownModel, one_line, suggest


def load(spec: str, request: Request) -> Source:
    file, _, name = (spec, "", "") if spec.endswith(".py") else spec.rpartition(":")
    path = Path(file).expanduser()
    if not path.is_file():
        raise UnknownModel(f"There is no file {path}. Check the path in {spec!r}.")
    if not name:
        raise UnknownModel(f"Name the function that returns the model, as in {file}:build.")
    if request.num_classes is not None:
        raise BadOption(f"--num-classes cannot change {spec}. Set the number of classes in that function.")

    code = _import(path.resolve())
    factory = getattr(code, name, None)
    if not callable(factory) or isinstance(factory, nn.Module):
        own = [key for key, value in vars(code).items() if getattr(value, "__module__", "") == code.__name__]
        functions = [key for key in own if not isinstance(getattr(code, key), nn.Module)]
        raise UnknownModel(f"{path} has no function {name!r}. {suggest(name, functions)}")
    with _blaming(path.resolve()):
        model = factory()
    if not isinstance(model, nn.Module):
        raise BadInput(f"{spec} returned a {type(model).__name__}. It must return a torch.nn.Module.")
    if request.weights:
        load_weights(model, request.weights)
    elif request.random_weights:
        for module in model.modules():
            getattr(module, "reset_parameters", lambda: None)()
    return Source(model, code=code)


def _import(path: Path) -> ModuleType:
    # The prefix keeps a file called torch.py or dag.py from replacing that package.
    code = ModuleType("cutline_factory_" + re.sub(r"\W", "_", path.stem))
    code.__file__ = str(path)
    sys.modules[code.__name__] = code
    if str(path.parent) not in sys.path:
        sys.path.insert(0, str(path.parent))  # left there, since `forward` may import a sibling too
    with _blaming(path):
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(code))
    return code


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    """Turns any failure into an error that names the innermost line that the user wrote."""
    try:
        yield
    except (Exception, SystemExit) as error:
        places = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
        if isinstance(error, SyntaxError):
            places.append((str(error.filename), error.lineno))
        theirs = [
            f"{file}, line {line}"
            for file, line in places
            if Path(file).is_relative_to(path.parent) and "site-packages" not in file and file != __file__
        ]
        cause = f"{type(error).__name__}: {one_line(error).rstrip('.')}"
        if theirs:
            raise BadInput(f"{theirs[-1]}: {cause}. Fix that line and try again.") from error
        raise BadInput(f"{path}: {cause}. The factory must be callable with no arguments.") from error
