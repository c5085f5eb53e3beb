"""The routes that list the served models, and that send their files to devices."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import zstandard
from fastapi import APIRouter, Request, Response
from fastapi.responses import FileResponse, StreamingResponse

from cloud_server.access import Caller, Who, for_devices
from cloud_server.models.served import Served
from cloud_server.state import Server, State
from dag.bundle.calls import describe_input
from dag.bundle.manifest import FITS, MANIFEST, MODEL
from shared.errors import NotFound
from shared.messages import ModelInfo, ModelSummary, ModelVersions
from shared.wire import OtherCalibration

router = APIRouter(tags=["models"])

_OCTETS = "application/octet-stream"
_ZSTD = {"Content-Encoding": "zstd", "Vary": "Accept-Encoding"}


def describe_versions(state: State, served: Served) -> ModelVersions:
    state.notice_calibration(served)
    return ModelVersions(
        fingerprint=served.bundle.fingerprint,
        manifest_sha256=served.bundle.manifest_sha256,
        calibration_id=served.calibration_id,
        old_versions=[one.bundle.fingerprint for one in state.versions.of(served.bundle.name)[1:]],
    )


def summarise(state: State, served: Served, who: Caller) -> ModelSummary:
    bundle = served.bundle
    return ModelSummary(
        **dict(describe_versions(state, served)),
        name=bundle.name,
        engine=served.engine_name,
        device=served.place,
        layers=len(bundle.graph.layers),
        edges=list(filter(who.may_see, state.profiles(served).edges())),
    )


def _public_files(served: Served) -> list[str]:
    """Lists the files that a device may download. A replay bundle's pickled model is code, so it is left out."""
    return [MANIFEST, *(file for file in served.bundle.manifest.files if file != MODEL)]


@router.get("/models")
@for_devices
def list_models(state: Server, who: Who) -> list[ModelSummary]:
    """Lists the models that the caller may use."""
    return [
        summarise(state, served, who) for name, served in state.versions.current.items() if who.may_use(name)
    ]


def _accepts_zstd(http: Request) -> bool:
    return "zstd" in http.headers.get("accept-encoding", "") and "range" not in http.headers


@router.get("/models/{name}", response_model=ModelInfo)
@for_devices
def describe_model(
    name: str, http: Request, state: Server, who: Who, version: str | None = None
) -> ModelInfo | Response:
    """Gives all that a device needs to plan for a model. It is compressed for a client that accepts zstd."""
    served = state.calibrated(name, version)
    manifest = served.bundle.manifest
    info = ModelInfo(
        **dict(summarise(state, served, who)),
        token_name=who.device.name if who.device else None,
        cuts=served.bundle.cuts,
        inputs=[
            f"{label}: {describe_input(manifest, index)}"
            for index, label in enumerate(manifest.signature.names)
        ],
        files=_public_files(served),
        profile=served.profile,
        calibration=served.calibration,
        queue_ms=state.scheduler.queue_ms,
        precision=served.precision,
        precision_agreement=served.precision_agreement,
    )
    if not _accepts_zstd(http):
        return info
    packed = zstandard.ZstdCompressor(write_checksum=True).compress(info.model_dump_json().encode())
    return Response(packed, 200, _ZSTD, "application/json")


@router.get(
    "/models/{name}/files/{file:path}",
    response_class=Response,
    responses={
        200: {"content": {_OCTETS: {}}},
        206: {"description": "The rest of the file.", "content": {_OCTETS: {}}},
    },
)
@for_devices
def download(name: str, file: str, http: Request, state: Server, version: str | None = None) -> Response:
    """Sends a file that the manifest lists: compressed for a client that accepts zstd, or in part for a Range.

    A file that the calibration names is `fits/` and its digest. It is always sent whole.
    """
    served = state.model(name, version)
    if file.startswith(f"{FITS}/"):
        if (data := served.bundle.fit_files.get(file.removeprefix(f"{FITS}/"))) is None:
            raise OtherCalibration(
                f"The calibration of {name} has no {file[:200]!r}. GET /models/{name} gives it."
            )
        return Response(data, media_type=_OCTETS)
    if file not in _public_files(served):
        raise NotFound(f"{name} has no file {file[:200]!r}. GET /models/{name} lists its files.")
    if file == MANIFEST:
        data = served.bundle.served_manifest
        if _accepts_zstd(http):
            return Response(zstandard.compress(data), 200, _ZSTD, _OCTETS)
        return Response(data, media_type=_OCTETS)
    if _accepts_zstd(http):
        return StreamingResponse(_compressed(served.bundle.path(file)), 200, _ZSTD, _OCTETS)
    return FileResponse(served.bundle.path(file), media_type=_OCTETS)


def _compressed(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from zstandard.ZstdCompressor(level=1).read_to_iter(file, read_size=2**20, write_size=2**20)
