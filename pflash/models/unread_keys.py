"""Metadata that pflash does not act on. A file whose arithmetic depends on any of it would load and write nonsense."""

import logging
import math
import re
from fnmatch import fnmatchcase
from typing import Any

from pflash.models.architectures import ARCHITECTURES
from pflash.models.gguf_file import GgufFile
from pflash.models.shape import ModelShape
from pflash.models.shape_metadata import MULTIPLIER_KEYS
from pflash.models.window_metadata import WINDOW_KEYS

log = logging.getLogger(__name__)

# After the architecture's name, as patterns.
_IN_THE_SHAPE = """
    block_count context_length embedding_length feed_forward_length expert_count nextn_predict_layers
    full_attention_interval attention.head_count attention.head_count_kv attention.key_length attention.value_length
    attention.layer_norm_rms_epsilon attention.recurrent_layers rope.dimension_count rope.freq_base rope.scale_linear
    rope.scaling.type rope.scaling.factor rope.scaling.attn_factor rope.scaling.original_context_length
    rope.scaling.yarn_log_multiplier rope.scaling.yarn_ext_factor rope.scaling.yarn_attn_factor rope.scaling.yarn_beta_*
    expert_used_count expert_feed_forward_length expert_shared_feed_forward_length
    ssm.conv_kernel ssm.state_size ssm.group_count ssm.time_step_rank ssm.inner_size
"""
# These serve images or embeddings, or old converters wrote them for every architecture.
_WITHOUT_EFFECT = """
    vocab_size *_token_id vision.* audio.* mm.* rope.dimension_sections *mrope_* n_deepstack_layers pooling_type
    classifier.* embedding_length_out use_parallel_residual tensor_data_layout attention.layer_norm_epsilon
    attention.sliding_window_pattern rope.scaling.finetuned
"""
_DESCRIPTIVE = ("general.", "tokenizer.", "split.", "quantize.")
_CHANGE_OF_BASIS = re.compile(r"hadamard|quarot|spinquant|(^|[._])(rht|rotat|permut)", re.IGNORECASE)


def check_unread_keys(file: GgufFile, shape: ModelShape) -> None:
    """An architecture's keys all describe its arithmetic. Other prefixes are free for anyone's notes."""
    prefix, strangers = shape.architecture + ".", []
    for key, value in file.metadata.items():
        if key.startswith(prefix):
            matters = not _is_as_we_compute(key.removeprefix(prefix), value, shape)
        else:
            matters = bool(value and _CHANGE_OF_BASIS.search(key))
            strangers += [] if key.startswith(_DESCRIPTIVE) else [key]
        if matters:
            raise file.unsupported(f"variant of {shape.architecture}: its metadata sets {key} to {value!r:.60}")
    if strangers:
        log.warning("%s: ignoring metadata of unknown meaning: %.300s", file.path, ", ".join(strangers))


def _is_as_we_compute(key: str, value: Any, shape: ModelShape) -> bool:
    if any(fnmatchcase(key, pattern) for pattern in (_IN_THE_SHAPE + _WITHOUT_EFFECT).split()):
        return True
    if key.startswith("expert_") and not shape.experts:
        return True
    row = ARCHITECTURES[shape.architecture]
    if (key in MULTIPLIER_KEYS and row.has_multipliers) or (key in WINDOW_KEYS and row.has_windows):
        return True
    if key in ("expert_weights_norm", "attention.causal", "ssm.v_head_reordered"):
        return bool(value)
    if key == "attention.rope_pattern":
        return isinstance(value, list) and all(value)
    if not (any(value) if isinstance(value, list) else value):  # as converters say that something is off
        return True
    if key == "attention.scale":
        scale = shape.multipliers.attention if shape.multipliers else shape.attention.head_size**-0.5
        return isinstance(value, float) and math.isclose(value, scale, rel_tol=1e-6)
    if key == "attention.sliding_window":
        return isinstance(value, int) and value >= shape.context
    if key in ("expert_gating_func", "expert_group_count", "expert_group_used_count"):  # a softmax over all
        return bool(value == 1)
    if key == "hidden_activation":
        return value in (("gelu_pytorch_tanh", "geglu") if row.has_windows else ("silu", "swish", "swiglu"))
    return key.endswith(("_scale", "scaling.alpha")) and value == 1
