"""Noticing other programs' work on the cores that a measurement needs."""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Callable

import psutil

from shared.messages import Profile


def _idle_s() -> float:
    """Returns the idle time, summed over the cores that this process may use."""
    cores = psutil.cpu_times(percpu=True)
    if hasattr(os, "sched_getaffinity"):
        cores = [core for index, core in enumerate(cores) if index in os.sched_getaffinity(0)] or cores
    return sum(core.idle + getattr(core, "iowait", 0) for core in cores)


def watching_load(measure: Callable[[], Profile]) -> Profile:
    """Measures a profile, and notes in it the share of its cores that other programs took meanwhile."""
    started, own_s, idle_s = time.perf_counter(), time.process_time(), _idle_s()
    profile = measure()
    free_cores = (_idle_s() - idle_s + time.process_time() - own_s) / (time.perf_counter() - started)
    if profile.device == "cpu":
        profile.busy_share = round(min(max(1 - free_cores / profile.threads, 0), 1), 2)
    if warning := profile.warning:
        logging.getLogger("cutline").warning("%s", warning)
    return profile
