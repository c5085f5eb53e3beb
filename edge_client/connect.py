"""Opening a session: this device's profile, the first measure of the link, and the first plan with its engines."""

from __future__ import annotations

import logging
import time
from dataclasses import replace
from typing import Literal

from dag.graph.cuts import resolve_cut
from dag.graph.nodes import INPUT, OUTPUT, Graph
from dag.planning.costs import Costs, Machine
from dag.planning.plan import Plan
from dag.planning.planner import Planner
from dag.planning.timing import Conditions
from dag.profiling.codecs import codec_speeds
from edge_client.adapt.estimates import is_like
from edge_client.adapt.limits import Setup
from edge_client.adapt.records import REFUSALS, Size
from edge_client.adapt.replica import ENGINE_S, Replica
from edge_client.device import Device
from edge_client.network.deadlines import NO_FALLBACK
from edge_client.network.remote import Remote
from edge_client.network.transport import within
from edge_client.runners.base import Runner
from edge_client.session import Session
from edge_client.undrafted import why_undrafted
from shared.codecs import codec_named
from shared.errors import CutlineError
from shared.messages import Engine
from shared.options import LINKS, ClientOptions, Goal

_FIRST_PROBE_BYTES = (16_000, 64_000, 256_000)  # each only if the last was too quick to time
_TIMINGS = 3  # of the round trip, and at most of the device

Role = Literal["only", "first", "spare"]


def replica_without_bundle(runner: Runner, remote: Remote, outage: CutlineError) -> Replica:
    """The model as a graph with no layers, whose only cut is `output`."""
    graph, machine = Graph({INPUT: [], OUTPUT: []}), Machine({Engine(runner.engine): {}})
    session = Session(runner, remote, Setup(Goal(), resolve_cut(graph, OUTPUT)))
    (replica := Replica(session, Costs(graph, machine, machine, {}))).lose(outage)
    return replica


def open_replica(
    device: Device,
    remote: Remote,
    options: ClientOptions,
    outage: CutlineError | None = None,
    repeats: int | None = None,
    fixed: Plan | None = None,
    role: Role = "only",
) -> Replica:
    """With an `outage`, finding the server is left to the controller. `repeats` is for a profile, if one must be made.

    A spare server is not the one that calls go to, so it may be away even if the device cannot finish by itself.
    """
    (placement, goal, connection), runner = options, device.runner
    cut = None if placement.cut == "auto" else device.bundle.cut(placement.cut)
    if cut:
        runner.check(cut)
    can_finish = connection.fallback and runner.can_finish and device.largest_head.local
    codec = codec_named(placement.codec)
    setup = Setup(goal, cut, codec, can_finish, device.memory, runner.is_loaded, fixed, role != "only")
    may_be_away = can_finish or role == "spare"
    if outage and not may_be_away:
        raise outage
    # The limits need no profile, so one that nothing meets is reported before anything is downloaded.
    costs = device.costs(None)
    Planner(costs, goal, cut, codec).best(Conditions(LINKS["lan"]))

    known, head_only = None, cut if not can_finish else None  # then nothing more may be downloaded
    if goal.min_agreement is not None and not device.shares_runner:
        device.check_precisions(head_only)
    if setup.adaptive and head_only and goal.min_agreement is not None:  # a redo runs the head again
        costs = device.costs(device.measure_head(head_only, repeats))
    elif setup.adaptive and head_only:  # only the codec is open
        costs = replace(costs, device=replace(costs.device, codecs=codec_speeds()))
    elif setup.adaptive:
        known = device.known_profile(online=outage is None)
        costs = device.costs(known or device.measure(repeats))
    replica = Replica(Session(runner, remote, setup, device, connection.deadline_ms), costs)
    replica.is_spare = role == "spare"
    wants_drafts = setup.adaptive and (goal.min_agreement or 1) < 1 and not replica.is_spare
    if wants_drafts and (why := why_undrafted(replica.choices["call"].planner, device.bundle)):
        logging.getLogger("cutline").warning(
            "%s sends no drafts at min_agreement=%s. %s", device.bundle.name, goal.min_agreement, why
        )
    if known and cut is None and device.largest_head.local and not replica.is_spare:
        _time_device(device, replica)
    try:
        if outage:
            raise outage
        reach_server(replica)
    except CutlineError as error:
        if not may_be_away or isinstance(error, REFUSALS):
            raise
        replica.lose(error)
        replica.first_plan()
    if not (replica.is_spare and runner.frugal):
        plan = replica.choices["call"].plan
        if device.shares_runner:  # the runner's own server may be away
            replica.session.fetch(plan, Size())
        runner.load(plan, can_finish)
    return replica


def reach_server(replica: Replica) -> None:
    """Measures the link, and has the server ready for the first plan."""
    session = replica.session
    session.share_profile()
    for _ in range(_TIMINGS if session.setup.watches_link else 1):
        replica.probe(0)
    for size_bytes in _FIRST_PROBE_BYTES if session.setup.watches_link else ():
        replica.estimates.byte_ms.clear()
        replica.probe(size_bytes)
        replica.update()
        if replica.probe_bytes(2 * size_bytes) <= size_bytes:
            break
    seconds = NO_FALLBACK.seconds(session.load_s) if session.setup.can_finish else ENGINE_S
    replica.warm(replica.first_plan(), within(seconds))


def _time_device(device: Device, replica: Replica) -> None:
    """A stored profile may be from a cooler or idler day."""
    runner, local, estimates = device.runner, replica.choices["call"].planner.local, replica.estimates
    runner.load(local, with_tail=True)
    for _ in range(_TIMINGS):
        example, started = runner.example(), time.perf_counter()
        with runner.run(local, example, with_tail=True):
            taken_ms = (time.perf_counter() - started) * 1000
        estimates.add_device(taken_ms, local.first.device_ms, time.perf_counter())
        if is_like([taken_ms], [local.first.device_ms * estimates.device.value]):
            return
