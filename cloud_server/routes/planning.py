"""The routes that store devices' profiles and make plans from them."""

from __future__ import annotations

import asyncio
import logging
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import Field

from cloud_server.access import Who, for_devices
from cloud_server.fleet import Fleet
from cloud_server.models.served import Served
from cloud_server.state import Server, State
from dag.planning.costs import bundle_costs, check_profile
from dag.planning.planner import Planner
from dag.planning.report import make_plan
from dag.planning.timing import Conditions
from shared.codecs import codec_named
from shared.errors import NoProfile, NotFound, Unavailable
from shared.messages import PlanReport, Profile
from shared.options import Goal, Placement, WhatIf, build, resolve_link

router = APIRouter(tags=["planning"])


class Question(WhatIf, Goal):
    """The query of /partition/best."""

    model: str
    link: str | None = Field(None, description="3g, 4g, wifi or lan, in place of the numbers.")
    bandwidth_mbps: float | None = None
    rtt_ms: float | None = None
    downlink_mbps: float | None = Field(None, description="By default the same as the uplink.")
    edge: str | None = Field(None, description="Whose profile to use. By default the newest.")
    engine: str | None = Field(None, description="Which of that edge's profiles. By default the newest.")
    cut: str = Field("auto", description="Pin the cut.")
    codec: str = Field("auto", description="Pin the codec.")
    runners_up: int = Field(3, ge=0, le=10_000, description="How many other cuts to list, besides both ends.")


def _answer(state: State, served: Served, question: Question, profile: Profile | None) -> PlanReport:
    link = resolve_link(question.link, question.bandwidth_mbps, question.rtt_ms, question.downlink_mbps)
    placement, bundle = build(Placement, cut=question.cut, codec=question.codec), served.bundle
    if profile is None:
        whose = f"The device {question.edge[:64]!r} has no" if question.edge else "No device has a"
        asked = {"--model": bundle.name, "--edge": question.edge, "--engine": question.engine}
        flags = shlex.join(
            word for flag, value in asked.items() if value and value != "auto" for word in (flag, value[:64])
        )
        raise NoProfile(
            f"{whose} profile of {bundle.name} here. On the device, run: cutline profile --server URL {flags}"
        )
    costs = bundle_costs(bundle, profile, served.profile, served.calibration)
    cut = None if placement.cut == "auto" else bundle.cut(placement.cut)
    planner = Planner(costs, question, cut, codec_named(placement.codec))
    now = Conditions(link, state.scheduler.queue_ms, question.slowdown, 1 / question.server_speedup)
    return make_plan(planner, now, question.runners_up)


@router.get("/partition/best")
def best_partition(question: Annotated[Question, Query()], state: Server) -> PlanReport:
    """Returns the best cut and codec for a registered device on this link."""
    served = state.calibrated(question.model)
    engine = None if question.engine == "auto" else question.engine
    return _answer(state, served, question, state.profiles(served).newest(question.edge, engine))


@router.post("/partition/best")
def best_partition_for(question: Annotated[Question, Query()], profile: Profile, state: Server) -> PlanReport:
    """Returns the best cut and codec for the profile in the body, which is not stored."""
    return _answer(state, state.calibrated(question.model), question, profile)


@router.get("/models/{name}/profiles/{edge}")
@for_devices
def get_profile(
    name: str,
    edge: str,
    state: Server,
    engine: str | None = None,
    device: str | None = None,
    version: str | None = None,
) -> Profile:
    """Returns a device's newest profile, for any engine and any kind of device unless they are named."""
    wanted = (None if one == "auto" else one for one in (engine, device))
    profile = state.profiles(state.model(name, version)).newest(edge, *wanted)
    if profile is None:
        raise NotFound(f"The device {edge[:64]!r} has no such profile of {name}. Run cutline profile there.")
    return profile


@contextmanager
def _storing() -> Iterator[None]:
    """Turns a failure to write under CUTLINE_HOME into a 503."""
    try:
        yield
    except OSError as error:
        raise Unavailable(
            f"The server cannot store profiles under CUTLINE_HOME: {error.strerror}. Make that folder writable.",
            60,
        ) from error


# Without `response_model`, FastAPI 0.115 takes a postponed `-> None` for a body and does not start.
@router.put("/models/{name}/profiles/{edge}", status_code=204, response_model=None)
@for_devices
def put_profile(name: str, edge: str, profile: Profile, state: Server) -> None:
    """Stores a profile under `edge`, whatever name it was measured under."""
    versions = state.versions.of(name)
    served = next((one for one in versions if one.bundle.fingerprint == profile.fingerprint), versions[0])
    check_profile(served.bundle, profile)
    with _storing():
        state.profiles(served).put(build(Profile, **(dict(profile) | {"edge": edge})))


@router.delete("/models/{name}/profiles/{edge}", status_code=204, response_model=None)
async def delete_profile(name: str, edge: str, state: Server, who: Who) -> None:
    """Deletes a device's profiles of the model, and its row in /devices."""
    with _storing():
        deleted = [
            await asyncio.to_thread(state.profiles(one).delete, edge) for one in state.versions.of(name)
        ]
    if not any([await state.cluster.ask(Fleet.forget, edge, name), *deleted]):
        raise NotFound(f"The device {edge[:64]!r} has no profile of {name}. /models lists those that do.")
    logging.getLogger("cutline").info("%s deleted the profile of %r for %r.", who, edge, name)
