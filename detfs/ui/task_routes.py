"""The page's private API for background tasks: training, and the searches."""

from fastapi import APIRouter, Response

from detfs.ui.route_support import build_json_response
from detfs.ui.session import AnnotationSession


def build_task_router(session: AnnotationSession) -> APIRouter:
    router = APIRouter()

    @router.post("/train")
    def start_training() -> Response:
        session.start_training()
        return build_json_response()

    @router.post("/cancel")
    def cancel_training() -> Response:
        if session.training_task:
            session.training_task.cancel()
        return build_json_response()

    @router.post("/search/name")
    def start_name_search(name: str) -> Response:
        session.start_name_search(name)
        return build_json_response()

    @router.post("/search/unknowns")
    def start_unknown_search() -> Response:
        session.start_unknown_search()
        return build_json_response()

    @router.post("/search/cancel")
    def cancel_search() -> Response:
        if session.search_task:
            session.search_task.cancel()
        return build_json_response()

    @router.get("/unknown-groups")
    def list_unknown_groups() -> Response:
        search = session.unknown_search
        return build_json_response(groups=search.build_groups(), image_count=search.searched_count)

    return router
