"""Asset files written from their schemas with the `gguf` package, and their networks in NumPy."""

import hashlib
import math

import gguf
import numpy as np

SEEDED_RULE = "cand_v5_latest_user_seed_reserve256_postlatest_then_score_fill"
VARIABLES = {
    "head": "PFLASH_SCORING_HEAD_GGUF",
    "segment": "PFLASH_SEGMENT_PROBE_GGUF",
    "request": "PFLASH_REQUEST_PROBE_GGUF",
    "stage2": "PFLASH_REQUEST_STAGE2_GGUF",
}
_NAMES = {
    "head": ("pflash_scoring_head", "scoringhead", "qwen3_5_0_8b_nope_qk_mass_v1"),
    "segment": ("segmentprobe", "segmentprobe", "qwen3_5_0_8b_segment_probe_v2"),
    "request": ("requestprobe", "requestprobe", "qwen3_5_0_8b_request_probe_v1"),
    "stage2": ("requeststage2", "requeststage2", "qwen3_5_0_8b_request_stage2_v3"),
}


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def layers(seed, **shapes):
    """A weight of each shape, and its bias."""
    random, made = np.random.default_rng(seed), {}
    for name, shape in shapes.items():
        is_norm = name == "norm"
        made[f"{name}.weight"] = is_norm + random.normal(0, 0.1 if is_norm else shape[-1] ** -0.5, shape)
        made[f"{name}.bias"] = random.normal(0, 0.1, shape[0] if is_norm or len(shape) == 2 else 1)
    return {name: values.astype(np.float32) for name, values in made.items()}


class AssetWriter:
    """Writes the original schemas, unless `common` says otherwise. A value of None removes a key or a tensor."""

    def __init__(self, folder, drafter, width=1024, common=None):
        self.folder, self.width, self.written = folder, width, {}
        self._common = common or {
            "runtime_gguf_sha256": sha256(drafter),
            "base_model": "Qwen/Qwen3.5-0.8B",
            "feature_tap": "post_block14_residual_before_block15",
        }

    def write(self, kind, **changes):
        architecture, prefix, schema = _NAMES[kind]
        contents = {"schema": schema} | getattr(self, f"_{kind}")() | self._common | changes
        path = self.folder / f"{kind}.gguf"
        writer = gguf.GGUFWriter(path, contents.pop("architecture", architecture))
        for name, value in contents.items():
            if isinstance(value, np.ndarray):
                writer.add_tensor(f"{prefix}.{name}", value)
            elif value is not None:
                stored_as = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
                writer.add_key_value(f"{prefix}.{name}", value, stored_as)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        self.written[kind] = contents
        return {VARIABLES[kind]: str(path)}

    def _head(self):
        made = layers(1, attn_q=(2048, self.width), attn_k=(512, self.width))
        return {name: values for name, values in made.items() if name.endswith("weight")}

    def _segment(self):
        groups = {
            f"{g}{name}": shape
            for g in ("", "subunit.", "container.")
            for name, shape in (("fc2", (256,)), ("conv", (5,)))
        }
        keys = {
            "threshold": 0.7,
            "norm_eps": 1e-5,
            "min_segment": 8,
            "max_segment": 48,
            "oversize_split": "line_aligned",
        }
        return keys | layers(2, norm=(self.width,), fc1=(256, self.width), **groups)

    def _request(self):
        keys = {"norm_eps": 1e-5, "tau": 1.0, "extraction_version": "request_runs_v2_minrun2_ge_raw_logit"}
        keys |= {"candidate_rule": SEEDED_RULE, "checkpoint_sha256": "abc"}
        return keys | layers(3, norm=(self.width,), fc1=(256, self.width), fc2=(256,))

    def _stage2(self):
        keys = {
            "feature_version": "s2_features_v4_lognd8_back_role3_relpos_loglen_s1c16_emb32x4_seedcap1024minusR",
            "assembly_version": "s2_query_v4_reserve256_seed_lookback512_postlatest_pinned",
            "fallback_version": "s2_fallback_v2_budget_x1.5_rawfits",
            "stage1_candidate_rule": SEEDED_RULE,
            "head_gguf_sha256": sha256(self.folder / "head.gguf"),
            "stage1_checkpoint_sha256": "abc",
            "tau_source": "dev-provisional",
        }
        keys |= {"norm_eps": 1e-5, "rms_eps": 1e-6, "s1_clamp": 16.0, "budget_factor": 1.5}
        keys |= {"tau2": 0.0, "tau_lb": -99.0, "tau_fb": 99.0}
        keys |= {"query_cap": 1024, "promoted_cap": 512, "post_reserve": 256, "min_run": 2}
        keys |= {"input_dim": 143, "hidden": 64, "embed": 32, "heads": 8}
        embeddings = dict.fromkeys(("cand", "lat_all", "lat_s1"), (32, 1024))
        return keys | layers(
            4, **embeddings, norm=(143,), fc1=(64, 143), fc2=(64,), msg_fc1=(32, 2048), msg_fc2=(2, 32)
        )


def linear(file, name, x):
    weight, bias = file[f"{name}.weight"], file[f"{name}.bias"]
    return x @ weight.T.astype(np.float64) + (bias if weight.ndim == 2 else bias[0])


def layer_norm(file, x):
    centred = x - x.mean(-1, keepdims=True)
    return (
        centred / np.sqrt((centred**2).mean(-1, keepdims=True) + file["norm_eps"]) * file["norm.weight"]
        + file["norm.bias"]
    )


def gelu_erf(x):
    return x / 2 * (1 + np.vectorize(math.erf)(x / math.sqrt(2)))


def request_logits(file, x):
    return linear(file, "fc2", gelu_erf(linear(file, "fc1", layer_norm(file, x))))


def boundary_probabilities(file, x, group=""):
    h = linear(file, "fc1", layer_norm(file, x))
    r = linear(file, group + "fc2", h / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (h + 0.044715 * h**3))))
    taps = file[group + "conv.weight"]
    near = [sum(taps[k] * r[t + k - 2] for k in range(5) if 0 <= t + k - 2 < len(r)) for t in range(len(r))]
    return 1 / (1 + np.exp(-(r + file[group + "conv.bias"] + near)))


def rms(x, weight):
    return x / np.sqrt((x.astype(np.float64) ** 2).mean(-1, keepdims=True) + 1e-6) * weight


def attention(head, norms, x, rows, keys):
    """[head, token]: the mean over `rows` of the softmax over `keys`. `norms` are block 15's three."""
    u = rms(x, norms[0])
    q = rms((u[rows] @ head["attn_q.weight"].T).reshape(len(rows), 8, 256), norms[1])
    k = rms((u[keys] @ head["attn_k.weight"].T).reshape(len(keys), 2, 256), norms[2]).repeat(4, axis=1)
    weights = np.exp(np.einsum("qhd,khd->hqk", q, k) / 16)
    mass = np.zeros((8, len(x)))
    mass[:, keys] = (weights / weights.sum(-1, keepdims=True)).mean(1)
    return mass
