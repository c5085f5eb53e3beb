"""Models with the habits that break other splitters. All have random weights."""

from collections import OrderedDict, namedtuple
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

Pair = namedtuple("Pair", "first second")


@dataclass
class Verdict:
    scores: torch.Tensor
    extra: object = None


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 6)

    @staticmethod
    def inputs(batch=1):
        return (torch.randn(batch, 6),)


class FunctionalAndLongSkip(Base):
    def forward(self, x):
        return self.c(F.gelu(self.b(self.a(x).tanh() * 2))).softmax(-1) + x


class Repeated(Base):
    def forward(self, x):
        for _ in range(4):
            x = self.a(x).relu()
        return self.b(x)


class Aliasing(Base):
    def __init__(self):
        super().__init__()
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x):
        x.mul_(2)
        hidden = self.a(x)
        view = hidden[:, :3]
        other = self.b(hidden)
        self.relu(hidden)
        view.add_(1)
        return self.c(hidden) + other + view.sum() + x


class Tied(Base):
    def __init__(self):
        super().__init__()
        self.wide, self.again = nn.Linear(6, 60), nn.Linear(6, 60)
        self.again.weight = self.wide.weight
        self.scale = nn.Parameter(torch.randn(6))

    def forward(self, x):
        x = self.b(self.wide(x * self.scale) @ self.wide.weight)
        return self.again(x * self.scale), self.scale


class MadeInside(Base):
    def forward(self, x):
        ramp = torch.arange(x.shape[0], device=x.device)[:, None]
        filled = torch.zeros(x.shape[0], 6)
        filled[:, 1] = self.a(x + ramp)[:, 0]
        return self.b(filled + torch.tensor([1.0, 2, 3, 4, 5, 6])) * ramp + ramp, x.shape[0]


class ManyDtypes(Base):
    def forward(self, x):
        h = self.a(x)
        kept = (h.t(), h > 0, h.argmax(1), h.half(), h.bfloat16(), torch.complex(h, -h), h[:, :0], h.sum())
        y = self.c(self.b(h))
        strided, mask, index, half, brain, wave, empty, scalar = kept
        return (
            torch.cat([y * mask, empty], 1)
            + strided.t()
            + index[:, None]
            + half
            + brain
            + wave.abs()
            + scalar
        )


class SeveralInputs(Base):
    def forward(self, x, more, scale=2, unused=None):
        return self.c(self.a(x) * scale + self.b(more["bias"][0]))

    @staticmethod
    def inputs(batch=1):
        return torch.randn(batch, 6), {"bias": [torch.randn(batch, 6)]}, 3, torch.ones(2)


class Nested(Base):
    def forward(self, x):
        early = self.a(x)
        late = self.c(self.b(early))
        return OrderedDict(pair=Pair(early, None), rest=[late, (late.max(1), "text", 3, x)])


class OddNames(nn.Module):
    NAMES = (
        "input",
        "with space",
        "a/b",
        "../up".replace(".", "_"),
        "output",
        "a+b",
        "层",
        "Case",
        "case",
        "50%#",
    )

    def __init__(self):
        super().__init__()
        for name in self.NAMES:
            self.add_module(name, nn.Linear(6, 6))

    def forward(self, x):
        for layer in self.children():
            x = layer(x)
        return x

    inputs = staticmethod(Base.inputs)


class NoLayers(nn.Module):
    def forward(self, x):
        return x

    inputs = staticmethod(Base.inputs)


class InnerAutocast(Base):
    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            x = self.b(self.a(x))
        with torch.no_grad():
            return self.c(x.float())


class DataDependentSize(Base):
    def forward(self, x):
        h = self.a(x)
        return self.b(h)[h > 0] * h.sum().item()


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(20, 8)
        self.lstm = nn.LSTM(8, 8, 2, batch_first=True, bidirectional=True)
        self.gru, self.rnn, self.out = (
            nn.GRU(16, 8, batch_first=True),
            nn.RNN(8, 8, batch_first=True),
            nn.Linear(8, 3),
        )

    def forward(self, tokens):
        states, (hidden, _) = self.lstm(self.embed(tokens))
        return self.out(self.rnn(self.gru(states)[0])[0]), hidden

    @staticmethod
    def inputs(batch=1):
        return (torch.randint(20, (batch, 2 + 3 * batch)),)


CAPTURABLE = [
    FunctionalAndLongSkip,
    Repeated,
    Aliasing,
    Tied,
    MadeInside,
    ManyDtypes,
    SeveralInputs,
    Nested,
    OddNames,
    NoLayers,
    InnerAutocast,
    DataDependentSize,
    Recurrent,
]


class ValueBranch(Base):
    """Which of `b` and `c` runs depends on the input, which is used again after every cut."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(6, 6)

    def forward(self, x):
        hidden = self.a(x)
        hidden = self.b(hidden) if x.sum() > 0 else self.c(hidden)
        return Verdict(self.head(hidden))


class RareBranch(Base):
    """Only a huge input takes the branch that needs the input again, so `prepare` never sees it."""

    def __init__(self):
        super().__init__()
        self.limit = 1000

    def forward(self, x):
        hidden = self.b(self.a(x))
        return self.c(hidden + x if hidden.abs().max() > self.limit else hidden)


class Merging(nn.Linear):
    """Adds its adapter into its weight for eval mode, and takes it out for training, as loralib's layers do."""

    def __init__(self):
        super().__init__(4, 4)
        self.delta, self.merged = nn.Parameter(torch.randn(4, 4)), False

    def train(self, mode=True):
        if self.merged == mode:
            self.weight.data += -self.delta.data if mode else self.delta.data
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) + (0 if self.merged else x @ self.delta.T)
