"""The parts that a call runs through, put together for a device with its bundle or without."""

from __future__ import annotations

import time
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from dag.graph.cuts import resolve_cut
from dag.graph.nodes import INPUT, OUTPUT, Graph
from dag.planning.candidates import Candidate
from dag.planning.costs import Costs
from dag.planning.planner import Planner
from dag.planning.timing import Conditions
from dag.profiling.codecs import codec_speeds
from edge_client.device import Device
from edge_client.heads.base import Runner
from edge_client.inputs import InputSampler
from edge_client.monitor import Background, Monitor
from edge_client.network.cache import CachedBundle
from edge_client.network.remote import Remote
from edge_client.routing.plan import REFUSALS, Plan
from edge_client.routing.router import Router
from edge_client.routing.setup import Setup
from edge_client.server import Served, Server
from shared.codecs import RAW, codec_named
from shared.errors import CutlineError
from shared.options import LINKS, ClientOptions, Goal

if TYPE_CHECKING:
    from torch import nn


class Session(NamedTuple):
    runner: Runner
    router: Router
    server: Server
    inputs: InputSampler
    bundle: CachedBundle | None = None
    background: Background | None = None

    def close(self, wait: bool = True) -> None:
        """Calls that are under way may still finish."""
        if self.background:
            self.background.stop(wait)


def session_without_bundle(model: nn.Module, remote: Remote, outage: CutlineError) -> Session:
    """The model as a graph with no layers, whose only cut is `output`."""
    from edge_client.heads.hooks import WholeModelRunner

    graph, runner = Graph({INPUT: [], OUTPUT: []}), WholeModelRunner(model)
    router = Router(Costs(graph, {}, {}, {}), Setup(Goal(), resolve_cut(graph, OUTPUT), RAW, runner.engine))
    router.server_failed(outage)
    return Session(runner, router, Server(remote, None, None, pinned=True), InputSampler(router, None))


def open_session(
    device: Device,
    remote: Remote,
    options: ClientOptions,
    outage: CutlineError | None = None,
    repeats: int | None = None,
    fixed: Candidate | None = None,
) -> Session:
    """With an `outage`, the server is left to the monitor. `repeats` is for a profile, if one must be made."""
    (placement, goal, connection), runner = options, device.runner
    cut = None if placement.cut == "auto" else device.bundle.cut(placement.cut)
    if cut:
        runner.check(cut)
    can_finish = connection.fallback and runner.can_finish and device.largest_head.local
    codec, engines = codec_named(placement.codec), (runner.engine, device.info.engine)
    setup = Setup(goal, cut, codec, *engines, can_finish, device.memory, runner.is_loaded, fixed)
    # The limits need no profile, so one that nothing meets is reported before anything is downloaded.
    costs = replace(device.costs(None), offered=device.bundle.kind.cuts_for(runner.engine))
    Planner(costs, goal, cut, codec).best(Conditions(LINKS["lan"]))
    if outage and not can_finish:
        raise outage

    known, head_only = None, cut if not can_finish else None  # then nothing more may be downloaded
    if goal.min_agreement is not None:
        device.try_int8(head_only)
    if setup.adaptive and head_only and goal.min_agreement is not None:  # a redo runs the head again
        costs = device.costs(device.measure_head(head_only, repeats))
    elif setup.adaptive and head_only:  # only the codec is open
        costs = replace(costs, device_codecs=codec_speeds())
    elif setup.adaptive:
        known = device.known_profile(online=outage is None)
        costs = device.costs(known or device.measure(repeats))
    router = Router(costs, setup)
    if known and cut is None and device.largest_head.local:
        _time_device(device, router)
    server = Server(
        remote,
        Served(device.info, device.bundle.graph.outputs),
        connection.deadline_ms,
        pinned=cut is not None,
    )
    inputs = InputSampler(router, device.bundle)
    monitor = Monitor(device, router, server, inputs)
    try:
        if outage:
            raise outage
        monitor.connect()
    except CutlineError as error:
        if not can_finish or isinstance(error, REFUSALS):
            raise
        router.server_failed(error)
        router.first_plan()
    runner.load(router.plans()[0], can_finish)
    return Session(runner, router, server, inputs, device.bundle, Background(monitor.step))


def _time_device(device: Device, router: Router) -> None:
    """A stored profile may be from a cooler or idler day."""
    runner, plan = device.runner, Plan(device.largest_head, RAW, device.runner.engine, None)
    runner.load(plan, with_tail=True)
    for _ in range(3):
        example, started = runner.example(), time.perf_counter()
        with runner.run(plan, example, with_tail=True):
            if router.learn_device((time.perf_counter() - started) * 1000):
                return
