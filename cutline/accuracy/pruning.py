"""Prunes the smallest convolution weights across a model, and fine-tunes it with those held at zero."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.utils import prune

from cutline.accuracy.classes import classes_of
from cutline.accuracy.datasets import Sample, read_dataset, read_training_split
from cutline.accuracy.evaluation import errors, label_rank
from cutline.files.inputs import PHOTO
from cutline.models.request import Source
from dag.pytorch import private
from dag.pytorch.meaning import meaning_of
from dag.tasks.scores import main_tensor
from dag.values import map_leaves, to_tensor
from shared.errors import BadInput, BadOption, one_line, require


class Pruning:
    """Prunes `source.model` in place. Its error is measured on `held_out`, which is the data that it does not train on."""

    def __init__(
        self, source: Source, device: torch.device, data: Path | None, steps: int, tick: Callable[[], None]
    ) -> None:
        self._model, self._preprocess = source.model.to(device), source.preprocess
        self._device, self._steps, self._tick = device, steps, tick
        self._convolutions: list[Any] = [
            module
            for module in self._model.modules()
            if isinstance(module, private.Convolution) and isinstance(module.weight, nn.Parameter)
        ]
        if not self._convolutions:
            raise BadOption(
                "The model has no plain convolution weights to prune. Name a convolutional model."
            )
        self.training: list[Sample] = []
        self.held_out: list[Sample] = []
        if data:
            if source.preprocess is None:
                raise BadOption("The model has no preprocessing for --data. Give --size, --mean and --std.")
            photo = self._batch([Sample(PHOTO)])
            self._meaning = meaning_of(
                self._model, lambda: self._forward(photo), photo.shape, source.task, source.labels
            )
            if (classes := classes_of(self._meaning)) is None:
                raise BadOption(
                    f"Error needs a classifier, and this model's task is {self._meaning}. Leave out --data."
                )
            if steps and self._meaning.scoring != "softmax":
                raise BadOption(
                    f"--steps trains a softmax classifier, and this model's task is {self._meaning}. Leave it out."
                )
            self.training, self.held_out = (
                read_training_split(data, classes) if steps else ([], read_dataset(data, classes))
            )

    def stages(self, rate_percent: float, batch_size: int, learning_rate: float) -> Iterator[dict[str, Any]]:
        """Yields a row for the model as given, once pruned, and once fine-tuned. The model ends with plain weights."""
        yield self._row("original")
        weights = [(module, "weight") for module in self._convolutions]
        prune.global_unstructured(weights, prune.L1Unstructured, amount=rate_percent / 100)
        if self._steps:
            yield self._row("pruned")
            self._fine_tune(batch_size, learning_rate)
        for module, name in weights:
            prune.remove(module, name)
        yield self._row("fine-tuned" if self._steps else "pruned")

    @torch.no_grad()
    def _row(self, stage: str) -> dict[str, Any]:
        ranks = []
        for sample in self.held_out:
            ranks.append(label_rank(self._forward(self._batch([sample])), self._meaning, sample))
            self._tick()
        return {
            "stage": stage,
            "conv_weights": sum(module.weight.numel() for module in self._convolutions),
            "nonzero": sum(int(module.weight.count_nonzero()) for module in self._convolutions),
            **errors(ranks),
        }

    def _batch(self, samples: Sequence[Sample]) -> torch.Tensor:
        assert self._preprocess is not None
        shape, images = (1, self._preprocess.channels, *self._preprocess.size), []
        for sample in samples:
            args, kwargs = map_leaves(to_tensor, sample.read(self._preprocess))
            if kwargs or [arg.shape for arg in args] != [shape]:
                raise BadInput(
                    f"{sample.source} is not one array of shape {shape}. Give photos, or such arrays."
                )
            images.append(args[0])
        return torch.cat(images).to(self._device, self._convolutions[0].weight.dtype)

    def _forward(self, images: torch.Tensor) -> Any:
        try:
            return self._model(images)
        except (RuntimeError, ValueError, TypeError, AssertionError) as error:
            raise BadOption(
                f"The model fails on inputs of shape {tuple(images.shape)} ({one_line(error).rstrip('.')}). "
                "Check --size and --batch-size."
            ) from error

    def _fine_tune(self, batch_size: int, learning_rate: float) -> None:
        transforms = require("torchvision.transforms", "models")
        assert self._preprocess is not None
        size = self._preprocess.size
        augment = transforms.Compose(
            [
                transforms.RandomCrop(size, padding=min(size) // 8, padding_mode="reflect"),
                transforms.RandomHorizontalFlip(),
                transforms.RandomErasing(scale=(0.02, 0.25), ratio=(1, 1)),  # cutout
            ]
        )
        self._model.requires_grad_().train()
        optimiser = torch.optim.SGD(self._model.parameters(), learning_rate, momentum=0.9)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, self._steps)
        torch.manual_seed(0)
        shuffler, queue = random.Random(0), list[Sample]()
        for step in range(self._steps):
            while len(queue) < batch_size:
                queue += shuffler.sample(self.training, len(self.training))
            batch = [queue.pop() for _ in range(batch_size)]
            output = self._forward(torch.stack([augment(image) for image in self._batch(batch)]))
            scores = main_tensor(output, self._meaning).flatten(1)
            labels = torch.tensor([sample.label for sample in batch], device=self._device)
            loss = nn.functional.cross_entropy(
                scores.clamp(min=1e-30).log() if self._meaning.scored else scores, labels
            )
            if not loss.isfinite():
                raise BadOption(f"Fine-tuning diverged at step {step + 1}. Lower --learning-rate.")
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            schedule.step()
            self._tick()
        self._model.eval()
