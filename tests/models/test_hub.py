"""The real hub client, against a stand-in for the hub."""

import hashlib
import json
import logging
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import huggingface_hub
import pytest

from pflash.errors import ModelError
from pflash.models.hub import locate_model, locate_wording
from pflash.models.hub_names import choose_file
from pflash.models.vision.locating import locate_named_projector, locate_projector

COMMIT = "a" * 40
PUBLISHED = [
    "README.md",
    "imatrix_unsloth.gguf",
    "mmproj-BF16.gguf",
    "mtp-Q-Q4_0.gguf",
    "MTP/Q-Q5_0.gguf",
    "dflash-Q8_0.gguf",
    "Eagle3-Q-F16.gguf",
    "dspark-Q-Q4_1.gguf",
    "Qwen3.8-27B-Q4_0.gguf",
    "Qwen3.8-27B-Q8_0.gguf",
    "Qwen3.8-27B-UD-Q4_K_XL.gguf",
    "Qwen3.8-27B-UD-Q4_K_M.gguf",
    "Qwen3.8-27B-MTP-Q6_K.gguf",
    "Qwen3.8-27B-IQ2_S-imat.gguf",
    "Q4_K_M/Qwen3.8-27B-Q4_K_M-00001-of-00002.gguf",
    "Q4_K_M/Qwen3.8-27B-Q4_K_M-00002-of-00002.gguf",
    "BF16/model-00001-of-00001.gguf",
]


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests += 1
        self.server.ranges += self.headers.get_all("Range", [])
        is_listing, code = self.path.startswith("/api/"), None
        if "/absent" in self.path:
            status, code = 401, "RepoNotFound"
        elif "/gated" in self.path and not is_listing and self.headers["Authorization"] != "Bearer good":
            status, code = 401, "GatedRepo"
        else:
            status = 403 if "/barred" in self.path and not is_listing else 200
        listing = [{"type": "file", "path": name, "size": 1, "oid": COMMIT} for name in PUBLISHED]
        body = (json.dumps({} if code else listing) if is_listing else self.path.split("/", 5)[-1]).encode()
        headers = {"ETag": hashlib.sha256(body).hexdigest(), "X-Repo-Commit": COMMIT}
        if status == 200 and self.server.resumes and (asked := self.headers["Range"] or "").endswith("-"):
            status, body = 206, body[int(asked.removeprefix("bytes=")[:-1]) :]
        headers["Content-Length"] = len(body)
        self.send_response(status)
        for name, value in (headers | ({"X-Error-Code": code} if code else {})).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body if is_listing else self.server.on_the_way(body))

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Each file holds its own name."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.requests, server.ranges, address = 0, [], f"http://127.0.0.1:{server.server_port}"
    server.resumes, server.on_the_way = True, bytes
    monkeypatch.setattr("pflash.models.downloads._PAUSE_SECONDS", 0)
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    for name, value in {
        "ENDPOINT": address,
        "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "hub"),
        "HF_TOKEN_PATH": str(tmp_path / "token"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_TELEMETRY": True,  # or the client asks for more, and keeps the answer in the user's cache
    }.items():
        monkeypatch.setattr(huggingface_hub.constants, name, value)
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", address)
    monkeypatch.delenv("HF_TOKEN", raising=False)
    yield server
    server.shutdown()
    server.server_close()


def test_each_name_gives_its_file_whatever_was_downloaded_before_and_then_needs_no_hub(hub, tmp_path):
    wanted = {
        ":UD-Q4_K_XL": "Qwen3.8-27B-UD-Q4_K_XL.gguf",
        ":ud_q4_k_xl": "Qwen3.8-27B-UD-Q4_K_XL.gguf",
        ":Q4_K_XL": "Qwen3.8-27B-UD-Q4_K_XL.gguf",
        ":UD-Q4_K_M": "Qwen3.8-27B-UD-Q4_K_M.gguf",
        ":q4_0": "Qwen3.8-27B-Q4_0.gguf",
        ":Qwen3.8-27B-Q8_0.gguf": "Qwen3.8-27B-Q8_0.gguf",
        ":q8_0": "Qwen3.8-27B-Q8_0.gguf",
        ":bf16": "BF16/model-00001-of-00001.gguf",
        ":MTP-Q6_K": "Qwen3.8-27B-MTP-Q6_K.gguf",
        ":IQ2_S": "Qwen3.8-27B-IQ2_S-imat.gguf",
        ":Q4_K_M": "Q4_K_M/Qwen3.8-27B-Q4_K_M-00001-of-00002.gguf",
        "": "Q4_K_M/Qwen3.8-27B-Q4_K_M-00001-of-00002.gguf",
    }
    for _ in range(2):
        hub.requests = 0
        assert {end: locate_model(f"hf:u/Qwen3.8-27B-GGUF{end}", tmp_path).read_text() for end in wanted} == wanted
    assert hub.requests == 0


def test_what_the_client_downloaded_by_itself_starts_offline(hub, tmp_path, monkeypatch):
    path = huggingface_hub.hf_hub_download("u/m", "Qwen3.8-27B-Q8_0.gguf")
    huggingface_hub.hf_hub_download("u/m", "Q4_K_M/Qwen3.8-27B-Q4_K_M-00001-of-00002.gguf")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert str(locate_model("hf:u/m:q8_0", tmp_path)) == path
    for lacking in ("q4_0", "q4_k_m"):
        with pytest.raises(ModelError, match=r"could not download u/m.*offline"):
            locate_model(f"hf:u/m:{lacking}", tmp_path)


@pytest.mark.parametrize("resumes", [True, False])
def test_a_download_says_its_size_and_the_next_launch_resumes_it(hub, tmp_path, caplog, monkeypatch, resumes):
    caplog.set_level(logging.INFO)
    lengths = iter([5, 3])
    hub.resumes, hub.on_the_way = resumes, lambda body: body[: next(lengths, 0)] if resumes else body[:8]
    with pytest.raises(ModelError, match="again to resume"):
        locate_model("hf:u/m:q8_0", tmp_path)
    hub.ranges, hub.on_the_way = [], bytes
    monkeypatch.setattr("pflash.runtime.progress._LINE_SECONDS", 0)
    assert locate_model("hf:u/m:q8_0", tmp_path).read_text() == "Qwen3.8-27B-Q8_0.gguf" and hub.ranges == ["bytes=8-"]
    assert "Q8_0.gguf, 21 bytes, resuming after 8 bytes" in caplog.text and "21 bytes of 21 bytes" in caplog.text
    assert not list(tmp_path.rglob("*.incomplete"))


def test_a_download_that_is_damaged_or_has_no_room_is_not_kept(hub, tmp_path, monkeypatch):
    hub.on_the_way = bytes.upper
    with pytest.raises(ModelError, match="arrived damaged"):
        locate_model("hf:u/m:q8_0", tmp_path)
    hub.on_the_way = bytes
    assert locate_model("hf:u/m:q8_0", tmp_path).read_text() == "Qwen3.8-27B-Q8_0.gguf"
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=3))
    with pytest.raises(ModelError, match=r"needs 21 bytes, but .* has 3 bytes free"):
        locate_model("hf:u/m:q4_0", tmp_path)


def test_a_downloaded_checkpoint_does_not_hide_the_repositorys_ggufs(hub, tmp_path):
    huggingface_hub.hf_hub_download("u/m", "model.safetensors")
    assert locate_model("hf:u/m:q4_k_xl", tmp_path).read_text() == "Qwen3.8-27B-UD-Q4_K_XL.gguf"


@pytest.mark.parametrize("type_name", ["f16", "q4_1", "q5_0", "q6_k", "unsloth"])
def test_a_side_file_is_never_taken_for_the_model(type_name):
    with pytest.raises(ModelError, match="has no single GGUF"):
        choose_file("u/m", PUBLISHED, type_name)


@pytest.mark.parametrize("name", ["M-MTP-Q4_0.gguf", "M-Imatrix-Q4_0.gguf", "Smtp-Q4_0.gguf", "only.GGUF"])
def test_a_model_may_be_named_after_what_it_was_made_with(name):
    assert choose_file("u/m", ["mtp-Q4_0.gguf", "M.imatrix", "imatrix.gguf", name], "") == name


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("gated", "is gated. Accept its terms.*set HF_TOKEN"),
        ("absent", "does not exist, or is private.*set HF_TOKEN"),
        ("barred", "HTTP 403.*set HF_TOKEN"),
    ],
)
def test_a_refusal_names_its_cause(hub, tmp_path, name, message):
    with pytest.raises(ModelError, match=f"u/{name}.*{message}"):
        locate_model(f"hf:u/{name}:q4_0", tmp_path)


def test_a_token_opens_a_gated_repository(hub, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "bad")
    with pytest.raises(ModelError, match="check that the token in HF_TOKEN"):
        locate_model("hf:u/gated:q4_0", tmp_path)
    monkeypatch.setenv("HF_TOKEN", "good")
    assert locate_model("hf:u/gated:q4_0", tmp_path).read_text() == "Qwen3.8-27B-Q4_0.gguf"


def test_for_its_wording_only_the_beginning_of_a_models_first_part_is_fetched_and_only_once(hub, tmp_path, monkeypatch):
    monkeypatch.setattr("pflash.models.hub._HEADER_BYTES", 6)
    header = locate_wording("hf:owner/repo:Q4_K_M", tmp_path)
    assert header.read_bytes().startswith(b"Q4_K_M") and hub.ranges == ["bytes=0-5"] and not (tmp_path / "hub").exists()
    requests = hub.requests
    assert locate_wording("hf:owner/repo:Q4_K_M", tmp_path) == header and hub.requests == requests
    assert locate_model("hf:owner/repo:Q8_0", tmp_path) == locate_wording("hf:owner/repo:Q8_0", tmp_path)
    with pytest.raises(ModelError, match="HF_TOKEN"):
        locate_wording("hf:owner/gated:Q4_0", tmp_path)


def test_a_models_projector_is_fetched_once(hub, tmp_path):
    assert locate_projector("hf:o/r:q4_0", tmp_path).read_text() == "mmproj-BF16.gguf"
    hub.requests = 0
    assert locate_projector("hf:o/r", tmp_path) == locate_named_projector("hf:o/r:bf16", tmp_path)
    assert locate_projector("model.gguf", tmp_path) is None and hub.requests == 0
    with pytest.raises(ModelError, match="o/r has no projector of type f16"):
        locate_named_projector("hf:o/r:f16", tmp_path)


def test_a_repository_is_asked_once_whether_it_has_a_projector(hub, tmp_path, monkeypatch):
    monkeypatch.setitem(globals(), "PUBLISHED", ["model-Q4_0.gguf"])
    locate_model("hf:o/r", tmp_path)
    hub.requests = 0
    assert locate_projector("hf:o/r", tmp_path) is None and hub.requests == 0
