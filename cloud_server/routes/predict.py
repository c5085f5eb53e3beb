"""The route that answers a photo's file in JSON, for clients that do not use Cutline's library."""

from __future__ import annotations

from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel, Field

from cloud_server.access import for_devices
from cloud_server.exchange import Exchange, binary_schema
from cloud_server.models.served import Served
from cloud_server.sources import PIXELS_PER_MB
from dag.bundle.calls import Arguments, photo_arguments
from dag.graph.nodes import INPUT
from dag.graph.structure import Structure, unflatten
from dag.tasks.answers import ClassScore, View, read_answer
from dag.tasks.scores import MIN_SCORE
from dag.values import like
from shared.errors import BadInput
from shared.media.photos import read_photo

router = APIRouter(tags=["any client"])

# Pillow hands some others to other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "HEIF")


class Box(BaseModel):
    label: str
    score: float
    box: list[float] = Field(description="x0, y0, x1, y1 in the upright photo's pixels.")


class Segment(BaseModel):
    label: str
    share: float = Field(description="Of the pixels.")


class Prediction(BaseModel):
    """The fields of `cutline infer --json`."""

    top: list[ClassScore] = Field(
        description="A classifier's best classes, or a regression's values. It is empty for other tasks."
    )
    boxes: list[Box] | None = Field(default=None, description="A detector's, the surest first.")
    segments: list[Segment] | None = Field(default=None, description="A segmenter's, the largest first.")
    embedding: list[float] | None = None
    cut: str = INPUT
    codec: str = "photo"
    bytes_sent: int
    ran_locally: bool = False
    latency_ms: float = Field(description="At the server, from the photo's last byte.")
    redone: bool = False
    version: str


@router.post(
    "/models/{name}/predict",
    response_model=Prediction,
    openapi_extra={"requestBody": {"required": True, **binary_schema("application/octet-stream")}},
)
@for_devices
async def predict(
    name: str,
    http: Request,
    top: Annotated[int, Query(ge=1)] = 5,
    min_score: Annotated[float, Query(ge=0, le=1)] = MIN_SCORE,
    version: str | None = None,
) -> Response:
    """Runs the whole model on the photo whose file is the body, with the bundle's preprocessing and labels."""

    view: View

    def read(served: Served) -> Arguments:
        nonlocal view
        manifest = served.bundle.manifest
        if manifest.preprocess is None:
            raise BadInput(
                f"{name} has no preprocessing for photos. Send tensors to /v2/models/{name}/infer."
            )
        if not body or http.headers.get("content-type", "").startswith("multipart/"):
            raise BadInput(
                "The body must be the photo's file itself, as curl --data-binary @cat.jpg sends it."
            )
        image = read_photo(body, int(served.settings.max_body_mb * PIXELS_PER_MB), _FORMATS)
        view = View.of(image.height, image.width, manifest.preprocess)
        return photo_arguments(manifest, image)

    def write(served: Served, leaves: list[Any], structure: Structure) -> Prediction:
        output, bundle = unflatten(structure, like(leaves, ())), served.bundle
        return Prediction(
            **read_answer(output, bundle.manifest.meaning, view, top, min_score).as_json(),
            bytes_sent=len(body),
            latency_ms=round(exchange.server_ms, 3),
            version=bundle.fingerprint,
        )

    with Exchange(name, http) as exchange:
        body = await exchange.receive()
        prediction = await exchange.run_whole(version, read, write)
    return exchange.respond(prediction.model_dump_json(exclude_none=True).encode(), "application/json")
