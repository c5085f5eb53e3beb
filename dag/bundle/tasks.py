"""Decides what a model's answer means, from what the user and the publisher say and from its last operators."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, get_args

import numpy as np

from dag.bundle.grids import grid_meaning
from dag.bundle.labels import published
from dag.bundle.manifest import Meaning, Task
from shared.errors import BadOption, suggest

TASKS: tuple[Task, ...] = get_args(Task)
_SPELLINGS: dict[str, Task] = {task.replace("-", ""): task for task in TASKS} | {
    "singlelabelclassification": "classification",
    "multilabelclassification": "multi-label",
    "objectdetection": "detection",
    "semanticsegmentation": "segmentation",
    "embeddings": "embedding",
    "featureextraction": "embedding",
}
_SCORES = ("logits", "out")
_VECTORS = ("sentence_embedding", "image_embeds", "text_embeds", "embedding", "embeddings")
_QUERIES, _LISTS = {"logits", "pred_boxes"}, {"0.boxes", "0.scores", "0.labels"}
_NO_OBJECT = re.compile(r"(?i)_*(no.?object|background)_*")
_NEEDS = {
    "detection": "logits and pred_boxes, a list of boxes, scores and labels, or YOLO's grid or rows of boxes",
    "segmentation": "scores of shape (batch, classes, height, width)",
    "embedding": "a vector of floating-point values",
    "regression": "floating-point values",
}

SOFTMAX, LOG_SOFTMAX, SIGMOID, LINEAR = "softmax", "logsoftmax", "sigmoid", "linear"
_SYNONYMS = {"expit": SIGMOID} | dict.fromkeys(
    ["gemm", "addmm", "matmul", "mm", "conv", "conv1d", "conv2d"], LINEAR
)
_INVERSES = {(LOG_SOFTMAX, "exp"): SOFTMAX, (SOFTMAX, "log"): LOG_SOFTMAX}
# After these, logits are still logits, and probabilities still probabilities.
_NEUTRAL = """
    view viewas reshape reshapeas flatten unflatten squeeze unsqueeze permute transpose t contiguous clone detach get
    to type typeas float double half bfloat16 cpu cast castlike identity dropout
    getitem select narrow slice gather indexselect split chunk unbind cat stack
    mean reducemean max amax reducemax clamp clip interpolate resize
    adaptiveavgpool1d adaptiveavgpool2d avgpool2d averagepool globalaveragepool adaptivemaxpool2d maxpool2d maxpool
""".split()  # noqa: SIM905
_KEEP_LOGITS = ("add", "radd", "sub", "mul", "rmul", "div", "truediv")  # a bias, a temperature, an ensemble


class Ending(NamedTuple):
    """The last operator that changed what a tensor's values mean, such as a softmax. It has torch's or ONNX's name."""

    operator: str = ""
    layer: str = ""  # the name of the last weight or layer on the way

    def then(self, operator: str) -> Ending:
        """Returns the ending of the tensor that `operator` makes from this one."""
        name = operator.lower().removeprefix("special_").replace("_", "")
        if name in _NEUTRAL or (self.operator == LINEAR and name in _KEEP_LOGITS):
            return self
        return self._replace(operator=_INVERSES.get((self.operator, name)) or _SYNONYMS.get(name, name))


class Evidence(NamedTuple):
    """What one call of the model showed. Outputs are named as `leaf_names` does."""

    outputs: Mapping[str, np.ndarray]
    endings: Mapping[str, Ending]
    input_shape: Sequence[int]  # of the first input
    config: Mapping[str, Any]  # a Hugging Face model's
    listed_classes: int | None = None  # of a detector that lists its boxes, whose outputs do not show it
    head_classes: int | None = None  # as a YOLO head states them


def task_named(name: str) -> Task:
    """Returns the task that `name` stands for, in Cutline's or Hugging Face's spelling, or raises BadOption."""
    if task := _SPELLINGS.get(re.sub(r"[-_\s]", "", str(name).lower())):
        return task
    raise BadOption(f"There is no task {name!r}. {suggest(str(name), TASKS)}")


def has_rows(values: Any) -> bool:
    """Whether each sample has one flat row of values, and not a map or a sequence."""
    return all(size == 1 for size in values.shape[2:])


def decide(seen: Evidence, task: Task | None, labels: list[str] | None) -> Meaning:
    """Returns the meaning, or raises if the task or the labels do not fit. Labels of None mean the publisher's."""
    names = seen.outputs.keys()
    if task in (None, "detection") and (names >= _QUERIES or names >= _LISTS):
        return _detector(seen, labels)
    if task in (None, "detection") and (
        found := grid_meaning(seen.outputs, seen.input_shape, labels, task is not None, seen.head_classes)
    ):
        return found
    is_picture = len(seen.input_shape) == 4  # a text model's pooler is only for fine-tuning
    vectors = (*_VECTORS, "pooler_output") if is_picture else _VECTORS
    preferred = vectors if task == "embedding" else (*_SCORES, *vectors)
    fitting = (
        name for name in (*preferred, *names) if name in names and (not task or _fits(task, seen, name))
    )
    if (output := next(fitting, None)) is None and task:
        shapes = ", ".join(f"{name} {one.dtype} {one.shape}" for name, one in list(seen.outputs.items())[:4])
        raise BadOption(
            f"The task {task} needs {_NEEDS.get(task, 'scores of shape (batch, classes)')}, but the model returns "
            f"{shapes or 'no tensor'}. Name another task, or none."
        )
    if output is None:
        return Meaning(labels=labels or None)
    if task == "embedding" and seen.outputs[output].ndim == 3:
        return Meaning(task=task, output=output, pooling=["mean"])
    assumed = False
    if task is None:
        task, assumed = _likely_task(seen, output, bool(labels))
    width = _width(seen, output)
    if task is None or task == "embedding":
        return Meaning(task=task, output=output, assumed=assumed, labels=None if task else labels or None)
    if labels is None and seen.config.get("id2label") and output in ("logits", "output"):
        labels = published(seen.config, width)
    _check_count(labels, width, *[2] * (width == 1 and task != "regression"))
    meaning = Meaning(task=task, output=output, classes=width, labels=labels or None, assumed=assumed)
    if task != "regression":
        ending = _operator(seen, output)
        if task == "multi-label" and ending in (SOFTMAX, LOG_SOFTMAX):
            raise BadOption(
                "The model ends in a softmax, which picks one class, so it cannot be multi-label. Use classification."
            )
        is_alone = task == "multi-label" or width == 1 or ending == SIGMOID
        meaning.scoring, meaning.scored = "sigmoid" if is_alone else "softmax", ending in (SOFTMAX, SIGMOID)
    return meaning


def _width(seen: Evidence, output: str) -> int:
    """Returns how many values each sample has. The model may have squeezed away the batch's axis or the classes'."""
    shape = seen.outputs[output].shape
    if len(shape) > 1:
        return shape[1]
    return shape[0] if shape and list(shape) != list(seen.input_shape[:1]) else 1


def _fits(task: Task, seen: Evidence, output: str) -> bool:
    values = seen.outputs[output]
    if values.dtype.kind != "f" or task == "detection":
        return False
    if task == "segmentation":
        return values.ndim == 4 and not has_rows(values)
    return _width(seen, output) > 1 if task == "embedding" else task == "regression" or has_rows(values)


def _operator(seen: Evidence, output: str) -> str:
    """Returns the output's last operator. Shares that add up to one count as a softmax, however they were made."""
    values, operator = seen.outputs[output], seen.endings.get(output, Ending()).operator
    if operator in (SOFTMAX, LOG_SOFTMAX, SIGMOID, LINEAR) or values.ndim < 2 or values.shape[1] < 2:
        return operator
    return SOFTMAX if values.size and values.min() >= 0 and _are_ones(values.sum(1)) else operator


def _are_ones(values: np.ndarray) -> bool:
    return bool(np.allclose(values, 1, atol=1e-3))


def _likely_task(seen: Evidence, output: str, has_labels: bool) -> tuple[Task | None, bool]:
    """Returns the task that the output suggests, and whether that is only an assumption."""
    values, width, operator = seen.outputs[output], _width(seen, output), _operator(seen, output)
    layer = seen.endings.get(output, Ending()).layer.lower()
    if values.dtype.kind != "f" or not values.size or output == "start_logits":
        return None, False
    if re.search("embed|hidden_state|pooler|feature", output):
        return "embedding", False
    if not has_rows(values):
        if values.ndim != 4:
            return None, False
        # A model that makes a picture, such as a denoiser, gives one channel, three, or as many as its input.
        is_picture = width in (1, 3, *seen.input_shape[1:2])
        is_map = list(values.shape[2:]) == list(seen.input_shape[2:]) and not is_picture
        is_named = width > 1 and (output in _SCORES or (values.min() >= 0 and _are_ones(values.sum(1))))
        is_named |= has_labels or operator == LOG_SOFTMAX or (output == "logits" and bool(seen.config))
        return ("segmentation", not is_named) if is_named or is_map else (None, False)
    if stated := _SPELLINGS.get(str(seen.config.get("problem_type")).replace("_", "")):
        return stated, False
    if operator == SIGMOID:
        return "multi-label" if width > 1 else "classification", False
    if has_labels or operator in (SOFTMAX, LOG_SOFTMAX) or "logit" in output:
        return "classification", False
    if width == 1:
        return None, False
    if _are_ones(np.square(values.reshape(-1, width)).sum(1)):
        return "embedding", False
    if "classifier" in layer or (operator in (LINEAR, "") and not re.search("proj|embed", layer)):
        return "classification", not re.search("fc|class|head|logit", layer)
    return "embedding", True


def _detector(seen: Evidence, labels: list[str] | None) -> Meaning:
    """Describes a detector with named outputs. DETR has one more score, for no object, and its successors have not."""
    if "logits" not in seen.outputs:
        if classes := seen.listed_classes:
            _check_count(labels, classes)
        elif labels and (highest := int(seen.outputs["0.labels"].max(initial=0))) >= len(labels):
            _check_count(labels, highest + 1)
        return Meaning(task="detection", output="0.scores", classes=classes, labels=labels or None)
    width, stated = seen.outputs["logits"].shape[-1], len(seen.config.get("id2label") or ())
    ending = seen.endings.get("logits", Ending()).operator
    if not stated and labels and len(labels) == width and _NO_OBJECT.fullmatch(labels[-1]):
        labels = labels[:-1]
    is_alone = ending == SIGMOID or (ending != SOFTMAX and (stated or len(labels or ())) == width)
    classes = width if is_alone else width - 1
    _check_count(labels, classes)
    return Meaning(
        task="detection",
        output="logits",
        scoring="sigmoid" if is_alone else "softmax",
        scored=ending in (SOFTMAX, SIGMOID),
        classes=classes,
        labels=published(seen.config, classes) if labels is None else labels or None,
    )


def _check_count(labels: list[str] | None, *counts: int) -> None:
    if labels and len(labels) not in counts:
        raise BadOption(
            f"There are {len(labels)} labels, but the model scores {counts[0]} classes. Name those from 0 to "
            f"{counts[0] - 1}, with the background if it is one of them."
        )
