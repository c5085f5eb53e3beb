"""Comparing a call's draft with an exact pass: before it is answered while drafts are in doubt, and otherwise after."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from dag.agreement import agreement, input_traits, margin_errors, margins_in, score_traits
from dag.answers import Findings
from dag.engines.rows import Checked
from dag.graph.structure import flatten
from dag.values import copied, map_leaves
from edge_client.heads.base import Call
from edge_client.routing.auditing import AuditingRouter
from edge_client.routing.records import Decision, Record
from edge_client.stream import Slot
from shared.errors import CutlineError

if TYPE_CHECKING:
    from edge_client.session import Session

Run = Callable[[Decision, Call], Any]


def audit(
    session: Session,
    call: Call,
    first: Record,
    output: Any,
    checked: Checked | None,
    slot: Slot,
    run: Run,
    run_aside: Run,
) -> Any:
    """The output to answer with. `run` makes a further pass of this call, and `run_aside` one that nobody waits for."""
    router, runner, decision = session.router, session.runner, first.decision
    assert isinstance(router, AuditingRouter) and session.bundle is not None
    calibration, meaning, plan = router.auditor.calibration, session.bundle.manifest.meaning, decision.plan

    def scores_of(result: Any) -> Any:
        return None if calibration.scores is None else flatten(result, arrays=True)[0][calibration.scores]

    def compare(draft: Any, exact: Any, was_accepted: bool) -> None:
        errors = (
            [] if calibration.scores is None else margin_errors(scores_of(exact), scores_of(draft)).tolist()
        )
        found = agreement(calibration.metric, meaning, exact, draft, calibration.sure_score)
        router.learn_comparison(plan, errors, found, was_accepted)

    scores = scores_of(output)
    if call.source and first.reply and first.reply.picture:
        traits = first.reply.traits or []
    else:
        traits = input_traits((call.source.decoded() if call.source else call).leaves)
    margins = checked.margins if checked else [] if scores is None else margins_in(scores).tolist()
    when = router.learn_call(traits + ([] if scores is None else score_traits(scores)), margins)
    if checked and checked.errors:
        router.learn_comparison(plan, checked.errors, None, was_accepted=False)
    is_redone = checked is not None and len(checked.errors) == len(checked.margins)
    if plan.first.trial and not is_redone and (when or decision.is_trial):
        # The user's own model runs only inside their calls, and in a stream other frames hide the wait.
        is_aside = when == "later" and not decision.is_trial and slot.use == "call" and runner.may_run_aside
        if is_aside:
            draft = output if isinstance(output, Findings) else map_leaves(copied, output)
            again = runner.copy_of(call)

            def later() -> None:
                with suppress(CutlineError), router.disturbed():
                    if exact := router.choose_audit(decision, is_aside=True):
                        compare(draft, run_aside(exact, again), was_accepted=True)

            session.aside.start(later)
        elif exact := router.choose_audit(decision, is_aside=False):
            slot.acquire()
            draft, output = output, run(exact, call._replace(is_redo=True))
            compare(draft, output, was_accepted=when == "later" and not decision.is_trial)
    router.follow_drift()
    return output
