"""The one controller: it learns from calls, plans, chooses the server, and starts the background jobs."""

from __future__ import annotations

import logging
import math
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from functools import partial
from typing import Any

from dag.planning.plan import Plan
from edge_client.adapt.choice import HORIZON_S, Challenger
from edge_client.adapt.estimates import TIMED_BYTES
from edge_client.adapt.health import Backoff
from edge_client.adapt.payloads import PackedSizes
from edge_client.adapt.records import REFUSALS, Record, Use
from edge_client.adapt.replica import Replica
from edge_client.adapt.route import MARGIN, Route
from edge_client.jobs import Jobs
from edge_client.session import ENGINE_S, Session
from shared.errors import CutlineError
from shared.logs import BoundedLog
from shared.messages import ACTIVE_S, Audited

log = logging.getLogger("cutline")

STEP_S = 1.0  # between steps, while calls are made
CONTACT_S = 5.0  # between reports, and between the pings of a server whose link needs no other probe
_TIME_SHARE = 0.005  # of the device's time, for searches. Measuring inputs gets as much.
_PROBE_BYTES_PER_S, _MOST_PROBE_BYTES = 8_000, 64_000
_HEADER_BYTES = 500  # a generous figure for one request and its reply


class Controller:
    """Chooses the servers and the plans. Calls read `routes` and `post` records, and `step` does the rest with no I/O."""

    def __init__(self, replicas: Sequence[Replica], jobs: Jobs) -> None:
        """Starts on the first replica that has a bundle, unless a later one is clearly faster."""
        self.replicas, self.jobs = list(replicas), jobs
        self.used = next((one for one in replicas if one.session.bundle), replicas[0])
        self.routes: dict[Use, tuple[Route, ...]] = {}  # in the order in which to try them
        self.counts: dict[str, Counter[str]] = defaultdict(Counter)  # of calls, by the server's address
        self.called_at = time.perf_counter()
        self.use: Use = "call"  # of the last call
        self._uses: set[Use] = set()
        self._records: deque[tuple[Session, Record]] = deque()
        self._lock, self._is_asleep, self._log = threading.RLock(), True, BoundedLog()
        self._challenger, self._making = Challenger(), Backoff()
        self._sample: list[Any] | None = None  # a call's arrays, which are still to be measured
        self._packed: PackedSizes | None = None
        self._search_at = self._sample_at = self._noted_at = self._stepped_at = -math.inf
        self._paid_at = self.called_at  # when the probes so far will be within their budget
        for one in replicas:
            one.probed_at = self.called_at  # by connect
        self._is_local = bool(self.used.session.health.outage)
        other, cost = self._rival()
        self.used = other if other and cost < MARGIN * self.used.cost("call") else self.used
        self.expect("call")

    # What calls use

    def post(self, session: Session, record: Record) -> None:
        """Queues a call's record for the next step. After a failed request, it makes new routes at once."""
        self._records.append((session, record))
        if any(attempt.error for attempt in record.attempts):
            self.catch_up()
        elif (
            self._is_asleep
            or record.has_alarm
            or any(one.agreement is not None for one in record.comparisons)
        ):
            self.jobs.wake()

    def takes_sample(self) -> bool:
        """Returns whether this call must put its arrays in its record, to measure how well they compress."""
        if is_due := time.perf_counter() >= self._sample_at:
            self._sample_at = math.inf
        return is_due

    def expect(self, use: Use) -> None:
        """Makes the routes for calls of this kind, if there are none yet."""
        if use not in self.routes:
            with self._lock:
                self._uses.add(use)
                self.catch_up()

    def catch_up(self) -> None:
        """Makes new routes now, from all that has happened. It searches for nothing, since a call may be waiting."""
        with self._lock:
            self._learn()
            self._plan(may_search=False)
        self.jobs.wake()

    def audited(self, replica: Replica) -> Audited | None:
        with self._lock:
            is_drafting = bool(replica.last_pass and replica.last_pass.trial)
            return replica.auditor.report(is_drafting) if replica.auditor else None

    def replace(self, old: Replica, new: Replica) -> None:
        """Puts another version of the model in the place of a server's present one."""
        with self._lock:
            self._learn()
            self.replicas[self.replicas.index(old)], new.size = new, old.size
            new.estimates.device = old.estimates.device
            self.used, self._packed = new if old is self.used else self.used, None
            self.catch_up()

    # The step

    def step(self) -> float:
        """Learns, plans and starts jobs. Returns the seconds until the next step, unless something happens before."""
        with self._lock:
            self._learn()
            self._measure_inputs()
            self._plan(may_search=self.called_at > self._search_at)
            now_s = time.perf_counter()
            due_at = min(self._start_jobs(one, now_s) for one in self.replicas)
            self._is_asleep = now_s - self.called_at >= STEP_S
            return min(due_at - now_s, math.inf if self._is_asleep and not self._records else STEP_S)

    def _learn(self) -> None:
        now_s = time.perf_counter()
        # Calls are slower beside this work. Taking that for a slower machine would ask for yet another plan.
        is_quiet = self.jobs.last_busy_at("make", "audit") < self._stepped_at
        self._stepped_at = now_s
        while self._records:
            session, record = self._records.popleft()
            self.called_at, self._sample = now_s, record.sample or self._sample
            for replica in (one for one in self.replicas if one.session is session):
                replica.learn(record, is_quiet)
                self._note_fallback(replica, record)
            if record.is_answered:
                counts = {"calls": 1, "fallbacks": record.fallback is not None, "redos": record.redone}
                self.counts[session.remote.url].update(counts)
                self.use = record.use

    def _measure_inputs(self) -> None:
        started, session, leaves, self._sample = time.perf_counter(), self.used.session, self._sample, None
        if leaves and session.bundle and session.setup.adaptive:
            self._packed = self._packed or PackedSizes(session.bundle)
            changed = self._packed.add(self.used.costs, leaves)
            for one in self.replicas if changed else ():
                if one.session.runner is session.runner and one.session.bundle:
                    one.learn_payloads(changed)
        if leaves:
            self._sample_at = time.perf_counter() + max(
                (time.perf_counter() - started) / _TIME_SHARE, CONTACT_S
            )

    def _plan(self, may_search: bool) -> None:
        started, used = time.perf_counter(), self.used
        for one in self.replicas:
            one.size, one.is_spare = used.size, one is not used
            one.estimates.device, one.estimates.decoding = used.estimates.device, used.estimates.decoding
            one.update(may_search)
            for use in self._uses:
                one.replan(use, may_search and use == self.use)
        if may_search:
            self._search_at = started + (time.perf_counter() - started) / _TIME_SHARE
        self._choose_server()
        order = [self.used, *self._others()]
        is_making = self.jobs.last_busy_at("make") == math.inf
        self.routes = {use: tuple(one.route(use, is_making) for one in order) for use in self._uses}

    def _others(self) -> list[Replica]:
        """The servers that calls do not go to, with the best first."""
        others = (one for one in self.replicas if one is not self.used and one.session.bundle)
        return sorted(others, key=lambda one: (bool(one.session.health.outage), one.cost(self.use)))

    def _rival(self) -> tuple[Replica | None, float]:
        """Returns the best spare server, and a call's cost there. That is infinite if calls would not reach it."""
        other = next(iter(self._others()), None)
        is_open = other and not (other.session.health.outage or other.choices[self.use].plan.first.local)
        return other, other.cost(self.use) if other and is_open else math.inf

    def _choose_server(self) -> None:
        used, (other, cost) = self.used, self._rival()
        if other is None:
            return
        if (outage := used.session.health.outage) and not (
            other.session.health.outage and used.session.bundle
        ):
            why = outage.why
        # Only calls show how busy a server is, so a move is a risk, which counts as a whole horizon.
        elif self._challenger.pays(id(other), cost, used.cost(self.use), HORIZON_S):
            why = "It is predicted to be faster."
        else:
            return
        if other.session.runner is not used.session.runner:
            used.session.runner.make_room()
        self.used, used.is_spare, other.is_spare = other, True, False
        self._log.warning("Calls now go to %s. %s", other.session.remote.url, why)

    # The log

    def _note_fallback(self, replica: Replica, record: Record) -> None:
        """Logs when the device starts and stops answering by itself. Calls that began before the last line are ignored."""
        is_local = record.fallback is not None
        is_news = record.is_answered and is_local != self._is_local and record.started > self._noted_at
        if is_news and (is_local or not replica.session.health.outage):
            self._is_local, self._noted_at = is_local, record.started if is_local else time.perf_counter()
            if is_local:
                self._log.warning("This device now answers by itself. %s", record.fallback)
            else:
                self._log.warning("This device is back on the server at %s.", replica.session.remote.url)

    # Jobs

    def _start_jobs(self, replica: Replica, now_s: float) -> float:
        """Starts the jobs that are due for one server, and returns when the next one is due."""
        session = replica.session
        if now_s - self.called_at > ACTIVE_S or not session.bundle:
            return math.inf
        if session.health.outage:
            due_at, size_bytes = session.health.look_at, TIMED_BYTES * (now_s >= self._paid_at)
        elif now_s - self.called_at >= STEP_S:
            return math.inf
        else:
            if now_s >= self._making.until and (plan := replica.wanted(self.use)):
                self.jobs.start("make", partial(self._make, replica, plan))
            due_at, size_bytes = self._next_probe(replica)
        if now_s < due_at:
            return due_at
        look = partial(session.look, size_bytes, replica.estimates.rtt_ms.value, replica.remote_plans())
        if self.jobs.start(f"probe {self.replicas.index(replica)}", look):
            spent_bytes = _HEADER_BYTES + (size_bytes + _HEADER_BYTES) * bool(size_bytes)
            replica.probed_at = now_s
            self._paid_at = max(self._paid_at, now_s) + spent_bytes / _PROBE_BYTES_PER_S
        return math.inf

    def _next_probe(self, replica: Replica) -> tuple[float, int]:
        """Returns when to probe a server that is up, and with how many bytes. A link that calls use gets only pings."""
        choice, probed_at = replica.choices[self.use], replica.probed_at
        is_surprised = replica.estimates.is_surprised
        if not replica.session.setup.watches_link or (self.called_at <= probed_at and not is_surprised):
            return math.inf, 0
        if not ((replica.is_spare or choice.plan.first.local) and choice.could_use_server):
            return probed_at + (STEP_S if is_surprised else CONTACT_S), 0
        # A surprise may borrow a step's worth of the budget, so that the next probe soon confirms it or not.
        due_at = probed_at + CONTACT_S if replica.is_spare else self._paid_at - STEP_S * is_surprised
        return due_at, replica.probe_bytes(_MOST_PROBE_BYTES)

    def _make(self, replica: Replica, plan: Plan) -> None:
        """Has both ends make a plan's engines before any call uses it. Calls do not depend on this."""
        session, health = replica.session, replica.session.health
        try:
            self.catch_up()  # so that calls are patient with the server meanwhile
            session.warm(plan, health.unless_silent(ENGINE_S))
            session.fetch(plan, replica.size, health.unless_silent())
            if session.runner.frugal:  # the old layers are about to go, so calls must not ask for them again
                with self._lock:
                    for choice in replica.choices.values():
                        choice.plan, choice.ready = plan, ()
                    self.catch_up()
            if not session.runner.stays_on_caller:
                session.load(plan, replica.size, replica.is_spare)
            self._making.reset()
        except CutlineError as error:
            if not session.remote.closed.is_set():
                log.info("The cut %s could not be made ready: %s", plan.first.cut, error)
            self._making.fail()
            if isinstance(error, REFUSALS):
                health.lose(error)
