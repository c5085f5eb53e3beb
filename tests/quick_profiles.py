"""Importing this makes profiles quick. The codecs are timed once, and a large model gets the fewest runs."""

import copy
from functools import partial

from dag.profiling import codecs, layers

layers.codec_speeds = partial(copy.deepcopy, codecs.codec_speeds())
layers.call_ms = partial(float, codecs.call_ms())
layers._BUDGET_S = 0.1
