"""One version of a model on one server: the parts that a call runs through. It has no thread of its own."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

from dag.graph.cuts import resolve_cut
from dag.graph.nodes import INPUT, OUTPUT, Graph
from dag.planning.costs import Costs, Machine
from dag.planning.plan import Pass, Plan
from dag.planning.planner import Planner
from dag.planning.timing import Conditions
from dag.profiling.codecs import codec_speeds
from edge_client.aside import Aside
from edge_client.device import Device
from edge_client.heads.base import Runner
from edge_client.inputs import InputSampler
from edge_client.network.cache import CachedBundle
from edge_client.network.remote import Remote
from edge_client.network.transport import Deadline, within
from edge_client.routing.auditing import router_for
from edge_client.routing.deadlines import NO_FALLBACK
from edge_client.routing.records import REFUSALS
from edge_client.routing.router import Router
from edge_client.routing.setup import Setup
from edge_client.undrafted import why_undrafted
from shared import wire
from shared.codecs import SOURCE, codec_named
from shared.errors import CutlineError, DeadlineExceeded, TooLarge
from shared.messages import Engine
from shared.options import LINKS, ClientOptions, Goal

PING, PING_S = 0, 2.0  # a probe with no body, and how long it may take
_FIRST_PROBE_BYTES = (16_000, 64_000, 256_000)  # at connect, each only if the last was too quick to time
_ENGINE_S = 120.0
_ACTIVE_S = 60  # with no call for this long, nothing is sent


class Session:
    def __init__(
        self,
        runner: Runner,
        router: Router,
        remote: Remote,
        device: Device | None = None,
        deadline_ms: float | None = None,
    ) -> None:
        """There is no `device` for as long as the server has never been reached."""
        self.runner, self.router, self.remote = runner, router, remote
        self.device, self.deadline_ms = device, deadline_ms
        self.bundle: CachedBundle | None = device.bundle if device else None
        self.inputs, self.aside = InputSampler(router, self.bundle), Aside()

    @property
    def is_active(self) -> bool:
        return self.router.clock() - self.router.called_at < _ACTIVE_S

    @property
    def misses_server(self) -> bool:
        """Whether it is time to look for it again."""
        return self.is_active and self.router.health.is_worth_a_look(self.router.clock())

    def cut_name(self, key: str) -> str:
        """As the caller spelt it, if it is the one that they asked for."""
        pinned = self.router.setup.cut
        return pinned.name if pinned and pinned.key == key else key

    def unless_silent(self, seconds: float = math.inf) -> Deadline:
        """For background requests. It ends once the link has gone silent, so as not to hold up the search for it."""
        left_s = within(seconds)
        return lambda: 0 if self.router.health.is_silent else left_s()

    def probe(self, size_bytes: int, afresh: bool = False) -> float:
        """Its milliseconds. A probe that fails after its ping got through shows a slow link, and not a dead one."""
        router, started, trip = self.router, time.perf_counter(), None
        seconds = PING_S if router.setup.can_finish else NO_FALLBACK.slack_s
        try:
            trip = self.remote.probe(size_bytes, within(seconds + router.estimates.rtt_ms / 500))
            router.traffic.heard(router.clock())
        except (DeadlineExceeded, TooLarge):
            if not size_bytes:
                raise
        finally:
            waited_ms = (time.perf_counter() - started) * 1000
            router.learn_probe(size_bytes, trip, waited_ms, afresh)
        return waited_ms if trip else math.inf

    def warm(self, plan: Plan, deadline: Deadline | None = None) -> None:
        """Have the server make the engines that it lacks for this plan."""
        assert self.bundle is not None
        for one in plan.passes:
            if not self.router.health.has_engine(one):
                request = Plan(one).request(self.bundle, self.bundle.served, warm=True)
                _, trip = self.remote.infer(wire.pack(request), deadline or within(_ENGINE_S))
                self.router.server_warmed(one, trip)

    def make_ready(self, plan: Plan) -> Iterator[None]:
        """At both ends, in steps."""
        assert self.device is not None
        runner, with_tail = self.device.runner, self.router.with_tail()
        self.warm(plan, self.unless_silent(_ENGINE_S))
        for one in plan.passes:
            yield from self.device.bundle.fetching(runner.files(one.cut, with_tail), self.unless_silent())
        if runner.frugal:  # the old layers are about to go, so calls must not ask for them again
            self.router.adopt(plan)
        if not (runner.stays_on_caller or (runner.frugal and self.router.is_spare)):
            runner.load(plan, with_tail)


def session_without_bundle(runner: Runner, remote: Remote, outage: CutlineError) -> Session:
    """The model as a graph with no layers, whose only cut is `output`."""
    graph = Graph({INPUT: [], OUTPUT: []})
    machine = Machine({Engine(runner.engine): {}})
    router = Router(Costs(graph, machine, machine, {}), Setup(Goal(), resolve_cut(graph, OUTPUT)))
    router.server_failed(outage)
    return Session(runner, router, remote)


def open_session(
    device: Device,
    remote: Remote,
    options: ClientOptions,
    outage: CutlineError | None = None,
    repeats: int | None = None,
    fixed: Plan | None = None,
    role: Literal["only", "first", "spare"] = "only",
) -> Session:
    """With an `outage`, finding the server is left to the upkeep. `repeats` is for a profile, if one must be made.

    A spare server is not the one that calls go to, so it may be away even if the device cannot finish by itself.
    """
    (placement, goal, connection), runner = options, device.runner
    cut = None if placement.cut == "auto" else device.bundle.cut(placement.cut)
    if cut:
        runner.check(cut)
    can_finish = connection.fallback and runner.can_finish and device.largest_head.local
    setup = Setup(
        goal,
        cut,
        codec_named(placement.codec),
        can_finish,
        device.memory,
        runner.is_loaded,
        fixed,
        role != "only",
    )
    may_be_away = can_finish or role == "spare"
    if outage and not may_be_away:
        raise outage
    # The limits need no profile, so one that nothing meets is reported before anything is downloaded.
    costs = device.costs(None)
    Planner(costs, goal, cut, setup.codec).best(Conditions(LINKS["lan"]))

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
    wants_drafts = setup.adaptive and (goal.min_agreement or 1) < 1 and role != "spare"
    if wants_drafts and (why := why_undrafted(Planner(costs, goal, cut, setup.codec), device.bundle)):
        logging.getLogger("cutline").warning(
            "%s sends no drafts at min_agreement=%s. %s", device.bundle.name, goal.min_agreement, why
        )
    router = router_for(costs, setup)
    router.is_spare = role == "spare"
    if known and cut is None and device.largest_head.local and not router.is_spare:
        _time_device(device, router)
    session = Session(runner, router, remote, device, connection.deadline_ms)
    try:
        if outage:
            raise outage
        _reach_server(session, device)
    except CutlineError as error:
        if not may_be_away or isinstance(error, REFUSALS):
            raise
        router.server_failed(error)
        router.first_plan()
    if router.is_spare and runner.frugal:
        return session
    for one in (
        router.plans()[0].passes if device.shares_runner else ()
    ):  # the runner's own server may be away
        device.bundle.fetch(runner.files(one.cut, can_finish))
    runner.load(router.plans()[0], can_finish)
    return session


def _reach_server(session: Session, device: Device) -> None:
    """Measure the link, and have the server ready for the first plan."""
    router = session.router
    device.share()
    if router.setup.watches_link:
        for size_bytes in (PING, PING, PING, *_FIRST_PROBE_BYTES):
            if session.probe(size_bytes, afresh=True) > router.estimates.rtt_ms + 25 and size_bytes:
                break
    load_s = sum(layer.load_ms for layer in device.bundle.served.profile.layers) / 1000
    seconds = NO_FALLBACK.seconds(load_s) if router.setup.can_finish else _ENGINE_S
    session.warm(router.first_plan(), within(seconds))
    if (
        device.bundle.takes_photos
    ):  # a server starts with the whole model, so a first photo need not wait to be told so
        router.server_warmed(Pass(INPUT, SOURCE, None, router.costs.server.engine))


def _time_device(device: Device, router: Router) -> None:
    """A stored profile may be from a cooler or idler day."""
    runner = device.runner
    runner.load(router.local, with_tail=True)
    for _ in range(3):
        example, started = runner.example(), time.perf_counter()
        with runner.run(router.local, example, with_tail=True):
            if router.learn_device((time.perf_counter() - started) * 1000):
                return
