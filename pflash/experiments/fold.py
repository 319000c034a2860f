"""Fold: the best segments are anchors, and each is completed to the smallest blocks around it."""

import numpy as np
from numpy.typing import NDArray

from pflash.compression.selection.candidates import Choice
from pflash.compression.selection.strict import Selector
from pflash.experiments.fold_blocks import find_blocks
from pflash.prompt.pins import spans_of
from pflash.prompt.prompt import Span


class Folder:
    def __init__(self, selector: Selector) -> None:
        prompt, candidates, settings = selector.segmenter.prompt, selector.candidates, selector.settings
        self._candidates, self._settings = candidates, settings
        self._mandatory = np.repeat(candidates.mandatory, candidates.lengths)
        self._walls = np.concatenate([[-1], np.flatnonzero(self._mandatory), [len(prompt)]])
        spans = prompt.rendering.spans
        found = [find_blocks(prompt.text_of(located.content), settings.fold_paragraphs) for located in spans]
        in_bytes = [
            np.add(span, located.content.begin)
            for located, f in zip(spans, found, strict=True)
            for span in f.code + f.text
        ]
        # A token belongs to the block that it ends in: indentation often shares a token with the newline before it.
        edges = np.searchsorted(prompt.offsets, np.reshape(in_bytes, (-1, 2)), "right") - 1
        self._blocks = sorted((Span(*pair) for pair in edges.tolist()), key=lambda block: -block.size)
        self._smallest = np.full(len(prompt), -1)  # per token, a block's index
        for index, (begin, end) in enumerate(self._blocks):
            self._smallest[begin:end] = index

        code_lines, lines = sum(f.code_lines for f in found), sum(f.nonblank_lines for f in found)
        self._is_code = 2 * code_lines >= max(1, lines)
        self._facts = {
            "strategy": "fold",
            "fold_blocks": len(self._blocks),
            "fold_code": self._is_code,
            "fold_code_lines": code_lines,
            "fold_nonblank_lines": lines,
            "fold_code_blocks": sum(len(f.code) for f in found),
            "fold_text_source": max(found, key=lambda f: f.nonblank_lines).text_source if found else "none",
        }

    def __call__(self, budget: int) -> Choice:
        candidates = self._candidates
        ranking = candidates.scores * candidates.lengths if self._is_code else candidates.scores
        kept, selected = self._mandatory.copy(), candidates.mandatory.copy()
        left, anchors, reason = budget - int(kept.sum()), 0, "candidates_exhausted"
        counts = {"fold_skipped": 0, "fold_capped": 0, "fold_contained": 0}
        for index in np.argsort(-ranking, kind="stable"):
            if candidates.mandatory[index]:
                continue
            if anchors == self._settings.fold_anchors:
                reason = "top_k_reached"
                break
            completion, capped = self._completion(Span(int(candidates.cuts[index]), int(candidates.cuts[index + 1])))
            new = completion[~kept[completion]]
            if not 0 < len(new) <= left:
                counts["fold_skipped" if len(new) else "fold_contained"] += 1
                reason = "budget_reached" if len(new) else reason
                continue
            kept[new], selected[index] = True, True
            left, anchors = left - len(new), anchors + 1
            counts["fold_capped"] += capped
        return Choice(kept, selected, reason, self._facts | counts | {"kept_spans": spans_of(kept)})

    def _completion(self, anchor: Span) -> tuple[NDArray[np.int64], bool]:
        """Its tokens, and whether a block was too long to be taken whole."""
        parts, capped = [anchor], False
        for token in (anchor.begin, (anchor.begin + anchor.end) // 2, anchor.end - 1):
            if self._smallest[token] >= 0:
                block = self._clipped(self._blocks[self._smallest[token]], token)
                is_long = block.size > self._settings.fold_cap
                capped |= is_long
                parts.append(Span(block.begin, block.begin + self._settings.fold_head) if is_long else block)
        return np.unique(np.concatenate([np.arange(*part) for part in parts])), capped

    def _clipped(self, block: Span, token: int) -> Span:
        """To the stretch without mandatory tokens that holds `token`."""
        after = int(np.searchsorted(self._walls, token))
        return Span(max(block.begin, int(self._walls[after - 1]) + 1), min(block.end, int(self._walls[after])))
