"""The pipeline with real assets on a slim drafter, and what it recorded."""

import base64
import json
from dataclasses import dataclass

import numpy as np

from pflash.compression.drafter import Drafter
from pflash.compression.pipeline import Pipeline
from pflash.compression.views.room import Room
from pflash.models.loading import as_floats
from pflash.models.model_file import ModelFile
from pflash.prompt.chat import parse_chat
from pflash.runtime.cancellation import Cancellation
from support.prompts import by_default, conversation, renderer
from support.talks import document

TURNS = (
    "system",
    "Be brief.",
    "user",
    document(6),
    "assistant",
    "I see.",
    "user",
    f"{document(14, 'thing')}\n\nWhich one?",
)
WHOLE_PROMPT = {"PFLASH_UNIFIED_VIEW": "0", "PFLASH_CHAT_VIEW": "0", "PFLASH_FALLBACK_SPREAD": "off"}


@dataclass
class Launch:
    drafter: object
    device: object
    folder: object

    def start(self, flags=None, **environment):
        self.trace, self._features = self.folder / "trace.jsonl", self.folder / "features.bin"
        given = {"PFLASH_TRACE_PATH": str(self.trace), "PFLASH_TRACE_REQUEST_FEATURES": str(self._features)}
        given |= {
            "PFLASH_CACHE_DIR": str(self.folder),
            "PFLASH_SELECT_CHUNK_SIZE": "16",
            "PFLASH_SELECT_QUERY_TOKENS": "8",
        }
        given |= {"PFLASH_CHAT_SKELETON_TOKENS": "20"}
        self.settings = by_default({"threshold": "0", "keep_ratio": "0.4"} | (flags or {}), **given | environment)
        loaded = Drafter.open(ModelFile(self.drafter), renderer(), self.device, self.settings)
        self._pipeline = Pipeline(renderer(), loaded.scorer, trace=loaded.trace)
        return self

    def send(self, turns=TURNS):
        """Returns the request's record in the selection trace."""
        self._features.unlink(missing_ok=True)
        chat = parse_chat(conversation(*turns))
        self.prepared = self._pipeline.prepare(chat, self.settings, Room(10**6, None), Cancellation())
        return json.loads(self.trace.read_text().splitlines()[-1])

    @property
    def features(self):
        """The resume point, x and the logits, read by the documented layout."""
        data = self._features.read_bytes()
        resume, count, width = np.frombuffer(data, "<i4", 3, 4)
        values = np.frombuffer(data, "<f4", offset=16)
        assert (data[:4], len(values)) == (b"RPF2", count * (width + 1))
        return resume, values[: count * width].reshape(count, width), values[count * width :]

    @property
    def norms(self):
        tensors = ModelFile(self.drafter).tensors
        return [as_floats(tensors[f"blk.15.attn_{part}norm.weight"]) for part in ("", "q_", "k_")]


def recorded(record, name, layout="<f8"):
    return np.frombuffer(base64.b64decode(record["replay"]["scores"][name]), layout)
