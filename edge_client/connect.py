"""Opening a session: this device's profile, the first measure of the link, and the first plan with its engines."""

from __future__ import annotations

import time
from dataclasses import replace

from dag.graph.cuts import resolve_cut
from dag.graph.nodes import INPUT, OUTPUT, Graph
from dag.planning.costs import Costs, Machine
from dag.planning.plan import Plan
from dag.planning.planner import Planner
from dag.planning.timing import Conditions
from dag.profiling.codecs import codec_speeds
from edge_client.adapt.estimates import FEW, is_like
from edge_client.adapt.limits import Setup
from edge_client.adapt.records import REFUSALS, Size
from edge_client.adapt.replica import Replica
from edge_client.device import Device
from edge_client.network.deadlines import NO_FALLBACK
from edge_client.network.remote import Remote
from edge_client.network.transport import within
from edge_client.runners.base import Runner
from edge_client.session import ENGINE_S, Session
from edge_client.undrafted import warn_if_undrafted
from shared.codecs import codec_named
from shared.errors import CutlineError
from shared.messages import Engine
from shared.options import LINKS, ClientOptions, Goal

_FIRST_PROBE_BYTES = (16_000, 64_000, 256_000)  # each only if the last was too quick to time


def replica_without_bundle(runner: Runner, remote: Remote, outage: CutlineError) -> Replica:
    """Returns a replica for a server that was never reached. Its graph has no layers, and its only cut is `output`."""
    graph, machine = Graph({INPUT: [], OUTPUT: []}), Machine({Engine(runner.engine): {}})
    session = Session(runner, remote, Setup(Goal(), resolve_cut(graph, OUTPUT)))
    session.health.lose(outage)
    return Replica(session, Costs(graph, machine, machine, {}))


def open_replica(
    device: Device,
    remote: Remote,
    options: ClientOptions,
    outage: CutlineError | None = None,
    has_peers: bool = False,
    is_spare: bool = False,
    is_late: bool = False,
    fixed: Plan | None = None,
) -> Replica:
    """Opens a session and its first plan. With an `outage`, the controller finds the server later.

    One that `is_late` is opened while calls go on. A spare server may be away even if the device cannot finish by itself.
    """
    (placement, goal, connection), runner = options, device.runner
    cut = None if placement.cut == "auto" else device.bundle.cut(placement.cut)
    if cut:
        runner.check(cut)
    can_finish = connection.fallback and runner.can_finish and device.largest_head.local
    codec = codec_named(placement.codec)
    setup = Setup(goal, cut, codec, can_finish, device.memory, fixed, has_peers)
    if outage and not (can_finish or is_spare):
        raise outage
    costs, is_stored = _costs(device, setup, outage is None, FEW if is_late and outage else None)
    replica = Replica(session := Session(runner, remote, setup, device, connection.deadline_ms), costs)
    replica.is_spare = is_spare
    if setup.adaptive and (goal.min_agreement or 1) < 1 and not is_spare:
        warn_if_undrafted(replica.choices["call"].planner, device.bundle)
    if is_stored and cut is None and device.largest_head.local and not (is_spare or is_late):
        _time_device(device, replica)
    try:
        if outage:
            raise outage
        device.share()
        reach_server(replica)
    except CutlineError as error:
        if not (can_finish or is_spare) or isinstance(error, REFUSALS):
            raise
        session.health.lose(error)
        replica.first_plan()
    plan = replica.choices["call"].plan
    if device.shares_runner:  # the runner's own server may be away
        session.fetch(plan, Size())
    session.load(plan, Size(), is_spare)
    return replica


def _costs(device: Device, setup: Setup, is_online: bool, repeats: int | None) -> tuple[Costs, bool]:
    """Measures as much of the device as the open choices need. Returns the costs, and whether a stored profile gave them."""
    # The limits need no profile, so one that nothing meets is reported before anything is downloaded.
    costs, may_draft = device.costs(None), setup.goal.min_agreement is not None
    Planner(costs, setup.goal, setup.cut, setup.codec).best(Conditions(LINKS["lan"]))
    head_only = None if setup.can_finish else setup.cut  # then nothing more may be downloaded
    if may_draft and not device.shares_runner:
        device.check_precisions(head_only)
    if not setup.adaptive:
        return costs, False
    if head_only and may_draft:  # a redo runs the head again
        return device.costs(device.measure_head(head_only, repeats)), False
    if head_only:  # only the codec is open
        return replace(costs, device=replace(costs.device, codecs=codec_speeds())), False
    known = device.known_profile(is_online)
    return device.costs(known or device.measure(repeats)), bool(known)


def reach_server(replica: Replica) -> None:
    """Measures the link, and has the server ready for the first plan."""
    session, estimates = replica.session, replica.estimates
    for size_bytes in (*[0] * FEW, *_FIRST_PROBE_BYTES) if session.setup.watches_link else [0]:
        estimates.byte_ms.clear()
        session.probe(size_bytes, estimates.rtt_ms.value)
        replica.update()
        if size_bytes and replica.probe_bytes(2 * size_bytes) <= size_bytes:
            break
    seconds = NO_FALLBACK.seconds(session.load_s) if session.setup.can_finish else ENGINE_S
    session.warm(replica.first_plan(), within(seconds))


def _time_device(device: Device, replica: Replica) -> None:
    """Times the whole model on the device, since its stored profile may be from a cooler or idler day."""
    runner, local, estimates = device.runner, replica.choices["call"].planner.local, replica.estimates
    runner.load(local, with_tail=True)
    for _ in range(FEW):
        example, started = runner.example(), time.perf_counter()
        with runner.run(local, example, with_tail=True):
            taken_ms = (time.perf_counter() - started) * 1000
        estimates.add_device(taken_ms, local.first.device_ms)
        if is_like([taken_ms], [local.first.device_ms * estimates.device.value]):
            return
