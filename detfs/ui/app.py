"""The FastAPI application of `detfs ui`."""

import mimetypes

from fastapi import Depends, FastAPI
from fastapi.staticfiles import StaticFiles

from detfs.serving.application import create_application
from detfs.serving.prediction_routes import ServedModel, build_prediction_router
from detfs.ui.annotation_routes import build_annotation_router
from detfs.ui.label_store import ConflictError
from detfs.ui.model_routes import build_model_router
from detfs.ui.route_support import build_directory_check
from detfs.ui.session import AnnotationSession
from detfs.ui.task_routes import build_task_router

STATIC_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}


def build_app(session: AnnotationSession, token: str | None) -> FastAPI:
    for suffix, media_type in STATIC_MEDIA_TYPES.items():  # The Windows registry may differ.
        mimetypes.add_type(media_type, suffix)
    app = create_application(token, session.close, {ConflictError: 409})
    prediction_router = build_prediction_router(
        lambda: ServedModel(session.preview_store.get_detector()), session.run_in_pool
    )
    app.include_router(prediction_router, tags=["prediction"])
    dependencies = [Depends(build_directory_check(session.label_store.directory))]
    for build_router in build_annotation_router, build_model_router, build_task_router:
        app.include_router(
            build_router(session), prefix="/api", include_in_schema=False, dependencies=dependencies
        )
    app.mount("/", StaticFiles(packages=[("detfs.ui", "static")], html=True))
    return app
