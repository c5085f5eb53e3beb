"""Runs one call from its input to its result: a first pass, a draft's check, and perhaps a second pass."""

from __future__ import annotations

import math
import random
import time
from contextlib import suppress
from functools import partial
from typing import Any

from dag.engines.rows import Checked, Rows, redo_close_rows
from dag.graph.structure import flatten, unflatten
from dag.tasks.agreement import margins_in, score_traits
from dag.tasks.answers import Postprocessed
from dag.values import copied, map_leaves
from edge_client.adapt.alarm import Alarm
from edge_client.adapt.controller import Controller
from edge_client.adapt.quality import AuditPolicy
from edge_client.adapt.records import (
    ABOUT_THE_INPUT,
    OWN_FAULTS,
    REFUSALS,
    Attempt,
    Comparison,
    Decision,
    Record,
)
from edge_client.adapt.route import Route
from edge_client.exchange import Exchange
from edge_client.inputs import Input
from edge_client.jobs import give_way
from edge_client.network.remote import MAX_REPLY_BYTES
from edge_client.result import Result, result_of
from edge_client.runners.base import Head, Reply
from edge_client.stream import Slot, Superseded
from shared import codecs, wire
from shared.errors import BadMessage, CutlineError, TooLarge, Unavailable


class Elsewhere(Exception):
    """The server failed, and the whole call is to be made again on another."""


def run_call(
    controller: Controller,
    route: Route,
    given: Input,
    slot: Slot,
    started: float,
    has_spare: bool,
    exact: bool,
) -> Result:
    """Runs the route's plan, and posts a record whatever happens. The caller holds `slot`."""
    session, record = route.session, Record(slot.use, started)
    ping = partial(controller.jobs.start, f"ping {session.remote.url}", session.ping)
    exchange = Exchange(route, slot, ping, started + (session.deadline_ms or math.inf) / 1000, has_spare)
    try:
        decision = route.decide(given.call.size, given.call.change, exact)
        output = _run_pass(exchange, given, decision, record)
        if not record.attempts[0].error:  # a fallback is exact
            output, is_redone_whole = _check(exchange, given, output, record)
            if (policy := route.audits) and policy.calibration:
                _watch(policy.alarm, policy.calibration.scores, given, output, record)
                if not is_redone_whole:
                    output = _audit(controller, policy, exchange, given, output, record)
        reasons = (one.error or one.decision.reason for one in record.attempts)
        record.is_answered, record.fallback = True, next(map(str, filter(None, reasons)), None)
        given.describe(record, controller.takes_sample)
        return result_of(session, given.call.deliver(output), record, _ms_since(started))
    finally:
        controller.post(session, record)


def _run_pass(exchange: Exchange, given: Input, decision: Decision, record: Record) -> Any:
    """Runs one pass, and returns the model's output, from the server or else from the device."""
    record.attempts.append(attempt := Attempt(decision))
    running = given.head(decision)
    begun = time.perf_counter()
    with running as head:
        attempt.head_ms, attempt.engine = _ms_since(begun), head.engine
        if head.crossing is not None and (reply := _ask_server(exchange, given, head, attempt)):
            return head.assemble(reply)
        if error := attempt.error:
            if exchange.has_spare and not isinstance(error, ABOUT_THE_INPUT):
                raise Elsewhere
            if not decision.can_finish or exchange.is_background or isinstance(error, REFUSALS + OWN_FAULTS):
                raise error
            # Finishing every live frame that was in flight would leave the device behind.
            if exchange.slot.is_superseded():
                raise Superseded
        exchange.slot.acquire()
        return head.finish_locally()


def _ask_server(exchange: Exchange, given: Input, head: Head, attempt: Attempt) -> Reply | None:
    """Returns the server's part of the answer. If there is none, the attempt's error says why."""
    begun = time.perf_counter()
    try:
        reply = given.send(head, attempt.decision, partial(exchange.ask, attempt))
        values = _decode(reply, head.returned)
    except CutlineError as error:
        if exchange.slot.cancelled.is_set():
            raise Unavailable("The call was cancelled.") from None
        error.__cause__ = error.__context__ = None  # their frames would keep the request until a collection
        attempt.error, attempt.trip = error.with_traceback(None), None
        return None
    finally:
        attempt.coding_ms = _ms_since(begun) - attempt.waited_ms
    attempt.reply, reply.tensors = reply, []
    return Reply(values, reply.structure)


def _decode(reply: wire.Reply, count: int | None) -> list[Any]:
    try:
        if count not in (None, len(reply.tensors)):
            raise BadMessage(f"It has {len(reply.tensors)} tensors instead of {count}.")
        return codecs.decode(reply.tensors, MAX_REPLY_BYTES)
    except (BadMessage, TooLarge) as error:
        raise Unavailable(f"The server's reply is damaged. {error}") from error


def _check(exchange: Exchange, given: Input, output: Any, record: Record) -> tuple[Any, bool]:
    """Redoes a draft's close rows. Returns the output, and whether every row was redone."""
    (first,), route = record.attempts, exchange.route
    plan, bundle = first.decision.plan, route.session.bundle
    checked = Checked(*first.reply.checked) if first.reply and first.reply.checked else None

    def redo(rows: Rows) -> list[Any]:
        exchange.slot.acquire()
        again = given.redo(rows)
        decision = route.decide_redo(first.decision, again.call.size, -_ms_since(exchange.until))
        return flatten(_run_pass(exchange, again, decision, record), arrays=True)[0]

    if (check := plan.check) and bundle and not plan.redoes_on_server:
        (drafted, structure), shapes = flatten(output, arrays=True), given.call.size.shapes
        merged, checked = redo_close_rows(
            bundle, bundle.graph.outputs, shapes, drafted, check.scores, check.margin, redo
        )
        output = unflatten(structure, merged) if checked.errors else output
    if checked:
        record.margins, record.redone = checked.margins, bool(checked.errors)
        record.comparisons += [Comparison(plan.first.trial, checked.errors)] * record.redone
    return output, bool(checked and len(checked.errors) == len(checked.margins))


def _watch(alarm: Alarm, place: int | None, given: Input, output: Any, record: Record) -> None:
    """Gives the alarm the input's traits, and those of the class scores if the output has them at `place`."""
    traits = given.traits(record.attempts[0].reply)
    if place is not None:
        scores = flatten(output, arrays=True)[0][place]
        record.margins, traits = record.margins or margins_in(scores).tolist(), traits + score_traits(scores)
    record.has_alarm = alarm.goes_off(traits)


def _audit(
    controller: Controller, policy: AuditPolicy, exchange: Exchange, given: Input, output: Any, record: Record
) -> Any:
    """Now and then runs the call's other pass too, and compares the two. Returns the output to answer with."""
    route, first = exchange.route, record.attempts[0].decision
    trial = first.plan.first.trial
    is_urgent = bool(trial) and policy.is_doubted  # the alarm has gone off since the draft began
    if not is_urgent and random.random() >= policy.share:
        return output
    # The user's own model runs only inside their calls, and in a stream other frames hide the wait.
    is_aside = not is_urgent and exchange.slot.use == "call" and route.session.runner.may_run_aside
    if not (decision := route.decide_audit(first, is_aside)):
        return output
    again, kept = given.again(), output if isinstance(output, Postprocessed) else map_leaves(copied, output)

    def compare(exchange: Exchange, record: Record) -> Any:
        other = _run_pass(exchange, again, decision, record)
        if trial:
            record.comparisons.append(policy.compare(other, kept, trial, not is_urgent))
        elif (tried := decision.plan.first.trial) and not record.attempts[-1].error:
            record.comparisons.append(policy.compare(kept, other, tried, False))
        return other if trial else output

    def compare_aside() -> None:
        if decision.plan.first.device:
            give_way()
        with suppress(CutlineError):
            compare(Exchange(route, Slot(), exchange.ping, is_background=True), audit := Record())
            controller.post(route.session, audit)

    if is_aside:
        record.has_trial = controller.jobs.start("audit", compare_aside) and not trial
        return output
    exchange.slot.acquire()
    record.redone, record.has_trial = record.redone or bool(trial), not trial
    return compare(exchange, record)


def _ms_since(moment: float) -> float:
    return (time.perf_counter() - moment) * 1000
