"""A damaged asset names the file, and the key or tensor at fault."""

import hashlib
import json
import math
import re

import numpy as np
import pytest

from pflash.compression.assets.hashes import file_sha256
from pflash.compression.assets.loading import load_assets
from pflash.errors import PflashError
from pflash.models.model_file import ModelFile
from support.prompts import by_default


def zeros(*shape):
    return np.zeros(shape, np.float32)


def load(drafter, tmp_path, **environment):
    return load_assets(ModelFile(drafter), by_default(PFLASH_CACHE_DIR=str(tmp_path), **environment))


OWN_HEAD = {
    "schema": "pflash_head_v1",
    "drafter": "qwen35:1024:16:2048",
    "blocks": [15],
    "blk.15.heads": [0],
    "in_windows": False,
}
DAMAGE = [
    ("head", {"architecture": "llama"}, "general.architecture must be 'pflash_scoring_head'"),
    ("head", {"schema": "other"}, "scoringhead.schema must be"),
    ("head", {"runtime_gguf_sha256": "00"}, "scoringhead.runtime_gguf_sha256 is 00, but the drafter"),
    ("head", {"base_model": None}, "has no scoringhead.base_model"),
    ("head", {"feature_tap": "block3"}, "scoringhead.feature_tap must be"),
    ("head", {"attn_k.weight": None}, "scoringhead.attn_k.weight is missing"),
    ("head", {"attn_q.weight": zeros(1024, 2048)}, "attn_q.weight has shape [2048, 1024], but must have [1024, 2048]"),
    ("head", OWN_HEAD | {"drafter": "llama:1:1:1"}, "scoringhead.drafter must be 'qwen35:1024:16:2048'"),
    ("head", OWN_HEAD | {"blocks": [3]}, "scoringhead.blocks must be a list of different numbers out of [15]"),
    ("head", OWN_HEAD | {"blk.15.heads": [8]}, "scoringhead.blk.15.heads must be"),
    ("head", OWN_HEAD | {"default.PFLASH_RECALL_GATE": "7"}, "default.PFLASH_RECALL_GATE must be"),
    ("segment", {"threshold": 1.0}, "segmentprobe.threshold must be above 0 and below 1"),
    ("segment", {"threshold": "high"}, "segmentprobe.threshold must be of type float"),
    ("segment", {"max_segment": 4}, "segmentprobe.max_segment must be at least min_segment"),
    ("segment", {"oversize_split": "any"}, "segmentprobe.oversize_split must be"),
    ("segment", {"conv.weight": zeros(4)}, "segmentprobe.conv.weight must have an odd number"),
    ("segment", {"subunit.conv.weight": zeros(3)}, "segmentprobe.subunit.conv.weight has shape [3]"),
    ("segment", {"container.fc2.bias": None}, "segmentprobe.container.fc2.bias is missing"),
    ("segment", {"fc1.bias": zeros(256).astype(np.float16)}, "segmentprobe.fc1.bias must be F32"),
    ("request", {"tau": math.nan}, "requestprobe.tau must be a number"),
    ("request", {"norm_eps": 0.0}, "requestprobe.norm_eps must be above 0"),
    ("request", {"extraction_version": "v1"}, "requestprobe.extraction_version must be"),
    ("request", {"candidate_rule": "v9"}, "requestprobe.candidate_rule must be"),
    ("request", {"policy.min_latest_share": 1.5}, "min_latest_share"),
    ("request", {"policy.min_prompt_tokens": 9, "policy.max_prompt_tokens": 8}, "min_prompt_tokens is above"),
    (
        "request",
        {"schema": "pflash_request_probe_v1", "drafter": OWN_HEAD["drafter"], "block": 3},
        "requestprobe.block means",
    ),
    ("stage2", {"head_gguf_sha256": "00"}, "requeststage2.head_gguf_sha256 must be"),
    ("stage2", {"stage1_checkpoint_sha256": "xyz"}, "requeststage2.stage1_checkpoint_sha256 must be"),
    ("stage2", {"rms_eps": 1e-5}, "requeststage2.rms_eps must be"),
    ("stage2", {"promoted_cap": 256}, "requeststage2.promoted_cap must be 512"),
    ("stage2", {"more.weight": zeros(1)}, "requeststage2.more.weight is not a tensor of this schema"),
    ("stage2", {"fc2.bias": zeros(1) + np.inf}, "requeststage2.fc2.bias holds values that are not finite"),
]


@pytest.mark.parametrize(("kind", "changes", "message"), DAMAGE, ids=[message for *_, message in DAMAGE])
def test_damage(slim_drafter, assets, tmp_path, kind, changes, message):
    files = assets.write("head") | assets.write("request") | assets.write(kind, **changes)
    with pytest.raises(PflashError, match=f"{kind}.gguf: .*{re.escape(message)}"):
        load(slim_drafter, tmp_path, **files)


def test_a_missing_or_truncated_file(slim_drafter, assets, tmp_path):
    files, path = assets.write("head"), tmp_path / "head.gguf"
    path.write_bytes(path.read_bytes()[:-5000])
    with pytest.raises(PflashError, match=r"head.gguf: truncated.*attn_k.weight"):
        load(slim_drafter, tmp_path, **files)
    path.unlink()
    with pytest.raises(PflashError, match=r"head.gguf: asset file not found"):
        load(slim_drafter, tmp_path, **files)


def test_optional_parts_may_be_absent_and_unknown_ones_present(slim_drafter, assets, tmp_path):
    absent = {
        f"{group}.{layer}.{part}": None
        for group in ("subunit", "container")
        for layer in ("fc2", "conv")
        for part in ("weight", "bias")
    }
    files = assets.write("segment", **absent, schema="qwen3_5_0_8b_segment_probe_v1", oversize_split=None, new=zeros(3))
    probe = load(slim_drafter, tmp_path, **files | assets.write("head", note="hello")).segment_probe
    assert (len(probe.convolutions), probe.rules.line_aligned) == (1, False)


def test_a_large_files_hash_is_computed_once_and_again_when_it_changes(tmp_path):
    file = tmp_path / "drafter"
    file.write_bytes(b"one")
    assert file_sha256(file, tmp_path) == hashlib.sha256(b"one").hexdigest()
    (memo,) = (tmp_path / "hashes-v1").iterdir()
    memo.write_text("f" * 64)
    assert file_sha256(file, tmp_path) == "f" * 64
    file.write_bytes(b"other")
    assert file_sha256(file, tmp_path) == hashlib.sha256(b"other").hexdigest()


@pytest.mark.setting("policy_file", "recency_pin")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_policy_is_the_files_then_the_json_files_then_the_variables(slim_drafter, assets, tmp_path, encoding):
    in_file = {"policy.max_runs": 3, "policy.min_mean_margin": 0.5, "policy.recency_pin_tokens": 7}
    files, path = assets.write("head") | assets.write("request", **in_file), tmp_path / "policy.json"
    overrides = {"min_mean_margin": "-inf", "min_max_margin": 2, "recency_pin_tokens": 9}
    path.write_bytes(json.dumps(overrides, indent=1).replace("\n", "\r\n").encode(encoding))

    def policy(**environment):
        found = load(slim_drafter, tmp_path, **files, **environment).request_probe.policy
        return found.max_runs, found.min_mean_margin, found.min_max_margin, found.recency_pin_tokens

    assert policy() == (3, 0.5, -math.inf, 7)
    assert policy(PFLASH_REQUEST_PROBE_POLICY=str(path)) == (3, -math.inf, 2, 9)
    assert policy(PFLASH_REQUEST_PROBE_POLICY=str(path), PFLASH_SELECT_QUERY_PROBE_RECENCY_PIN="0")[3] == 0


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"max_run": 1}', "max_run"),
        ('{"max_runs": 1.5}', "max_runs"),
        ('{"min_max_margin": "big"}', "min_max_margin"),
        ("[]", "object"),
        ("{", "Invalid JSON"),
        ('{"min_latest_share": 0.9, "max_latest_share": 0.1}', "is above"),
    ],
)
def test_a_bad_policy(slim_drafter, assets, tmp_path, text, message):
    (tmp_path / "policy.json").write_text(text)
    files = assets.write("head") | assets.write("request")
    with pytest.raises(PflashError, match=f"policy.json: .*{message}"):
        load(slim_drafter, tmp_path, **files, PFLASH_REQUEST_PROBE_POLICY=str(tmp_path / "policy.json"))
