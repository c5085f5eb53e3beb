"""The REST routes of the Open Inference Protocol, as Triton's and KServe's clients call them."""

from __future__ import annotations

from importlib import metadata
from typing import Annotated, Any

from fastapi import APIRouter, Header, Request, Response
from pydantic import BaseModel

from cloud_server import protocol
from cloud_server.access import for_devices
from cloud_server.exchange import Exchange, binary_schema
from cloud_server.models.served import Served
from cloud_server.protocol import InferRequest, InferResponse, TensorMetadata
from cloud_server.routes.operations import health
from cloud_server.state import Server
from dag.bundle.calls import Arguments, unbind
from dag.graph.structure import Structure, leaf_names
from shared.errors import BadInput

router = APIRouter(prefix="/v2", tags=["any client"])
_OCTETS = "application/octet-stream"


class ServerMetadata(BaseModel):
    name: str = "cutline"
    version: str
    extensions: list[str] = ["binary_tensor_data"]


class ServerHealth(BaseModel):
    live: bool = True
    ready: bool = True


class ModelReady(BaseModel):
    name: str
    ready: bool = True


class ModelMetadata(BaseModel):
    name: str
    versions: list[str]
    platform: str = "cutline"
    inputs: list[TensorMetadata]
    outputs: list[TensorMetadata]


class TensorConfig(BaseModel):
    name: str
    data_type: str
    dims: list[int]


class ModelConfig(BaseModel):
    """What Triton's clients read of a model's configuration. With no `max_batch_size`, the dims include the batch."""

    name: str
    platform: str = "cutline"
    max_batch_size: int = 0
    input: list[TensorConfig]
    output: list[TensorConfig]


def _fingerprint(version: str | None) -> str | None:
    """Maps the version 1, which clients ask for by default, to None, which is the current one."""
    return None if version == "1" else version


def _request_schema() -> dict[str, Any]:
    """Returns the request's JSON schema with its parts written out, since FastAPI does not list them for this route."""
    schema = InferRequest.model_json_schema()
    parts, fields = schema.pop("$defs"), schema["properties"]
    fields["inputs"]["items"], fields["outputs"]["anyOf"][0]["items"] = parts["Tensor"], parts["Wanted"]
    return schema


_INFER: dict[str, Any] = {
    "response_model": InferResponse,
    "responses": {200: binary_schema(_OCTETS)},
    "openapi_extra": {
        "requestBody": {
            "required": True,
            "content": {
                "application/json": {"schema": _request_schema()},
                **binary_schema(_OCTETS)["content"],
            },
        }
    },
}


@router.get("")
@for_devices
async def server_metadata() -> ServerMetadata:
    return ServerMetadata(version=metadata.version("cutline"))


@router.get("/health/live")
@router.get("/health/ready")
@router.head("/health/live", include_in_schema=False)
@router.head("/health/ready", include_in_schema=False)
async def server_health(state: Server) -> ServerHealth:
    await health(state)
    return ServerHealth()


@router.get("/models/{name}/ready")
@router.get("/models/{name}/versions/{version}/ready")
@for_devices
async def model_ready(name: str, state: Server, version: str | None = None) -> ModelReady:
    await health(state)
    return ModelReady(name=state.model(name, _fingerprint(version)).bundle.name)


@router.get("/models/{name}")
@router.get("/models/{name}/versions/{version}")
@for_devices
def model_metadata(name: str, state: Server, version: str | None = None) -> ModelMetadata:
    served = state.model(name, _fingerprint(version))
    bundle, signature = served.bundle, served.bundle.manifest.signature
    return ModelMetadata(
        name=name,
        versions=[one.bundle.fingerprint for one in state.versions.of(name)],
        inputs=list(map(TensorMetadata.of, signature.names, map(bundle.info, bundle.inputs))),
        outputs=list(map(TensorMetadata.of, leaf_names(signature.result).values(), served.output_infos())),
    )


@router.get("/models/{name}/config")
@router.get("/models/{name}/versions/{version}/config")
@for_devices
def model_config(name: str, state: Server, version: str | None = None) -> ModelConfig:
    described = model_metadata(name, state, version)
    inputs, outputs = (
        [TensorConfig(name=one.name, data_type=f"TYPE_{one.datatype}", dims=one.shape) for one in tensors]
        for tensors in (described.inputs, described.outputs)
    )
    return ModelConfig(name=name, input=inputs, output=outputs)


@router.post("/models/{name}/infer", **_INFER)
@router.post("/models/{name}/versions/{version}/infer", **_INFER)
@for_devices
async def infer_tensors(
    name: str,
    http: Request,
    version: str | None = None,
    length: Annotated[int | None, Header(alias=protocol.HEADER_LENGTH, ge=0)] = None,
) -> Response:
    """Runs the whole model on named tensors, in JSON or as raw bytes behind it."""
    request: InferRequest

    def read(served: Served) -> Arguments:
        nonlocal request
        if (encoding := http.headers.get("content-encoding", "identity")) != "identity":
            raise BadInput(f"The body is compressed with {encoding[:40]!r}. Send it uncompressed.")
        request, arrays = protocol.read_request(body, length)
        signature = served.bundle.manifest.signature
        if arrays.keys() != set(signature.names):
            raise BadInput(f"{name} takes the inputs {signature.names}, not {list(arrays)[:20]}.")
        return unbind(signature, [arrays[one] for one in signature.names])

    def write(served: Served, leaves: list[Any], structure: Structure) -> tuple[bytes, int | None]:
        results = {label: leaves[index] for index, label in leaf_names(structure).items()}
        return protocol.write_response(request, name, served.bundle.fingerprint, results)

    with Exchange(name, http) as exchange:
        body = await exchange.receive()
        answer, json_bytes = await exchange.run_whole(_fingerprint(version), read, write)
    if json_bytes is None:
        return exchange.respond(answer, "application/json")
    return exchange.respond(answer, _OCTETS, {protocol.HEADER_LENGTH: str(json_bytes)})
