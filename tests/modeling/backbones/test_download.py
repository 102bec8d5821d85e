"""The backbone download, against a hub on the loopback interface."""

import hashlib
import logging
import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
from huggingface_hub import constants
from huggingface_hub.utils import _detect_agent, _http
from safetensors.numpy import save

from detfs.config import compose_settings
from detfs.errors import ModelError
from detfs.modeling.backbones.download import PINNED_BACKBONES, PinnedWeights
from detfs.modeling.backbones.frozen_vit import find_weights

CONTENT = save({"weight": np.zeros(4, np.float32)})
REVISION = "a" * 40


class HubHandler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.request_paths.append(self.path)
        self.server.user_agents.append(self.headers["User-Agent"])
        self.send_response(self.server.status)
        self.send_header("Retry-After", "30")
        self.send_header("X-Repo-Commit", REVISION)
        self.send_header("ETag", '"abc"')
        self.send_header("Content-Length", str(len(self.server.content)))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(self.server.content)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with HTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.status, server.request_paths, server.user_agents = 200, [], []
        server.content = CONTENT
        endpoint = f"http://user:secret@127.0.0.1:{server.server_port}"
        overrides = {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path),
            "AGENT_HARNESSES_PATH": str(tmp_path / "harnesses.json"),
            "HF_HUB_ETAG_TIMEOUT": 10**9,
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }
        for name, value in overrides.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(_detect_agent, "_registry", None)
        monkeypatch.setattr(logging.getLogger("huggingface_hub"), "propagate", True)
        monkeypatch.delenv("HF_HUB_DISABLE_TELEMETRY", raising=False)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_find_weights_requests_only_the_file(hub):
    assert find_weights("owner/model", None).read_bytes() == CONTENT

    assert set(hub.request_paths) == {"/owner/model/resolve/main/model.safetensors"}
    assert not any("torch" in user_agent for user_agent in hub.user_agents)
    assert not constants.HF_HUB_DISABLE_TELEMETRY and "HF_HUB_DISABLE_TELEMETRY" not in os.environ


def test_find_weights_logs_wait_and_names_cause_when_rate_limited(hub, monkeypatch, caplog):
    hub.status, delays = 429, []
    caplog.set_level(logging.INFO)
    monkeypatch.setattr(_http.time, "sleep", delays.append)

    with pytest.raises(ModelError, match=r"HTTP 429 Too Many Requests\. Retry later") as raised:
        find_weights("owner/model", None)

    assert caplog.text.count("Waiting 31.0s") == len(delays) > 0
    assert "secret" not in caplog.text + str(raised.value)


def test_find_weights_names_cause_for_locked_directory(tmp_path, monkeypatch):
    def deny_access(path, **options):
        raise PermissionError(13, "Permission denied", str(path))

    with monkeypatch.context() as patch, pytest.raises(ModelError, match="Permission denied"):
        patch.setattr(os, "stat", deny_access)  # Permissions do not bind root.
        find_weights("owner/model", str(tmp_path))


@pytest.fixture
def pinned_name(monkeypatch):
    pinned = PinnedWeights(REVISION, hashlib.sha256(CONTENT).hexdigest())
    monkeypatch.setitem(PINNED_BACKBONES, "owner/pinned", pinned)
    return "owner/pinned"


@pytest.mark.parametrize("preset", ["default", "fast", "accurate", "paper"])
def test_backbone_of_preset_is_pinned(preset):
    assert compose_settings(preset).backbone.name in PINNED_BACKBONES


def test_find_weights_requests_pinned_revision_once(hub, pinned_name):
    path = find_weights(pinned_name, None)
    assert set(hub.request_paths) == {f"/owner/pinned/resolve/{REVISION}/model.safetensors"}
    hub.request_paths.clear()

    assert find_weights(pinned_name, None) == path
    assert hub.request_paths == []


CORRUPT_FILES = pytest.mark.parametrize(
    ("name", "content"),
    [
        ("owner/pinned", CONTENT[:-1] + b"\1"),
        ("owner/model", CONTENT[:-1]),
        ("owner/model", b"<html>Log in to the proxy</html>"),
    ],
    ids=["wrong checksum", "truncated", "html"],
)


@CORRUPT_FILES
def test_find_weights_does_not_cache_corrupt_download(hub, pinned_name, name, content):
    hub.content = content
    with pytest.raises(ModelError, match="was corrupt, and has been deleted"):
        find_weights(name, None)
    hub.content = CONTENT

    assert find_weights(name, None).read_bytes() == CONTENT


@CORRUPT_FILES
def test_find_weights_replaces_corrupt_cached_file(hub, pinned_name, name, content):
    find_weights(name, None).write_bytes(content)

    assert find_weights(name, None).read_bytes() == CONTENT


def test_find_weights_replaces_empty_cached_file(hub):
    find_weights("owner/model", None).write_bytes(b"")

    assert find_weights("owner/model", None).read_bytes() == CONTENT
