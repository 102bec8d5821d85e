"""The page's private API for images, annotations and classes."""

import tempfile
from collections import Counter
from functools import lru_cache
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.responses import FileResponse
from starlette.background import BackgroundTask
from starlette.concurrency import run_in_threadpool

from detfs.ui.annotations import Box
from detfs.ui.image_rendering import MAX_IMAGE_SIDE, render_jpeg
from detfs.ui.label_file import write_label_archive
from detfs.ui.label_store import AnnotationEdit, resolve_class_name
from detfs.ui.route_support import (
    build_image_check,
    build_json_response,
    compute_directory_id,
    decode_body,
)
from detfs.ui.session import AnnotationSession

Color = Annotated[str | None, Query(pattern="^#[0-9a-f]{6}$")]


def build_annotation_router(session: AnnotationSession) -> APIRouter:
    router, label_store = APIRouter(), session.label_store
    validate_image_name = build_image_check(label_store)
    ImageName = Annotated[str, Depends(validate_image_name)]

    @lru_cache(maxsize=1)
    def count_labels(version: int) -> tuple[Counter[str], int]:
        """Return the number of boxes by class, and of good parts that are not held out."""
        images = label_store.labels.images.values()
        good_count = sum(image.good for image in label_store.get_training_images().values())
        return Counter(label for image in images for label in image.accepted_labels), good_count

    @router.get("/directory")
    def get_directory() -> Response:
        directory = label_store.directory
        return build_json_response(name=directory.name, id=compute_directory_id(directory))

    @router.get("/status")
    def get_status() -> Response:
        """`version` changes with the labels and images, and `model_version` with all else."""
        version, labels, base = label_store.version, label_store.labels, session.model_store.base
        box_counts, good_count = count_labels(version)
        fold_count = session.quality_meter.cross_validator.update_count
        return build_json_response(
            version=version,
            model_version=[base.key, base.state.thresholds, base.state.anomaly_shift],
            prediction_version=session.predictions.update_count + fold_count,
            is_model_current=session.preview_store.is_current,
            classes=[
                {"name": name, "boxes": box_counts[name], "color": labels.colors.get(name)}
                for name in session.classes
            ],
            good_count=good_count,
            detects_anomalies=session.preview_store.preview.model.detects_anomalies,
            anomaly_shift=base.state.anomaly_shift,
            is_trained=bool(base.model.classes),
            training=session.model_store.training,
            search=session.search_task and session.search_task.status,
            notices=session.scanner.notices,
        )

    @router.get("/images")
    def list_images() -> Response:
        """Each row is (name, state, accepted box count, class names, tags)."""
        labels, rows = label_store.labels, []
        for name in label_store.image_paths:
            image = labels.images.get(name)
            state, names = (image.state, image.accepted_labels) if image else ("untouched", [])
            tags = [*(image.tags if image else ()), *["held-out"] * labels.is_held_out(name)]
            rows.append((name, state, len(names), set(names), tags))
        return build_json_response(images=rows)

    @router.post("/images")
    async def upload_image(file_name: str, request: Request) -> Response:
        name = await run_in_threadpool(session.scanner.add_image, file_name, await request.body())
        return build_json_response(name=name)

    @router.get("/image")
    def get_image(
        name: ImageName,
        max_size: Annotated[int, Query(ge=16, le=MAX_IMAGE_SIDE)] = MAX_IMAGE_SIDE,
        box: Annotated[Box | None, Query()] = None,
    ) -> Response:
        content = render_jpeg(label_store.directory / name, max_size, box)
        return Response(content, media_type="image/jpeg", headers={"Cache-Control": "max-age=60"})

    @router.get("/annotations")
    def get_annotations(name: ImageName) -> Response:
        image = label_store.get_annotations(name)
        return build_json_response(
            size=image.size,
            annotations=image.annotations,
            complete=image.complete,
            empty=image.empty,
            good=image.good,
            held_out=label_store.labels.is_held_out(name),
        )

    @router.post("/annotations")
    async def edit_annotations(name: ImageName, request: Request) -> Response:
        edit = await decode_body(request, AnnotationEdit)
        await run_in_threadpool(label_store.apply_edit, name, edit)
        return await run_in_threadpool(get_annotations, name)

    @router.post("/annotations/batch")
    async def edit_images(request: Request) -> Response:
        edits = await decode_body(request, dict[str, AnnotationEdit])
        await run_in_threadpool(lambda: list(map(validate_image_name, edits)))
        await run_in_threadpool(label_store.apply_edits, edits)
        return build_json_response()

    @router.post("/classes/add")
    def add_class(name: str, color: Color = None) -> Response:
        label_store.add_class(name := resolve_class_name(name, session.classes), color)
        return build_json_response(name=name)

    @router.post("/classes/rename")
    def rename_class(name: str, new_name: str) -> Response:
        return build_json_response(name=session.replace_class(name, new_name))

    @router.post("/classes/delete")
    def delete_class(name: str) -> Response:
        return build_json_response(name=session.replace_class(name, None))

    @router.get("/labels")
    def download_labels() -> Response:
        temporary_directory = tempfile.TemporaryDirectory()
        path = Path(temporary_directory.name, "labels.zip")
        write_label_archive(path, label_store.labels, label_store.image_paths)
        return FileResponse(path, background=BackgroundTask(temporary_directory.cleanup))

    return router
