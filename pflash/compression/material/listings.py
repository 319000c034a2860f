"""Finds what is neither prose nor code, and has no rule of its own: settings, paths, search hits, dumps and blobs.

Any line of it may be the one that counts, and no line says what the others hold, so a scorer cannot rank them.
"""

import re

import numpy as np

from pflash.compression.material.sheet import Sheet, among, clusters
from pflash.prompt.pins import Mask

_ENTRY = re.compile(
    rb"""\n(?: [\w./\\@-]{1,200}(?:[:-]\d+[:-]|\.[a-z]{1,5}:) | \d+[:-](?!\d) | \ {0,8}(?:Line\ |\#)\d+[:\ ]  # hits
      | [-dl][-r][-w][-xs][-r] | [\ |`]{0,64}(?:\xe2\x94|[|`]--\ ) | [0-9a-f]{7,64}\                # ls, tree, hashes
      | [\w.-]{1,80}[\ \t]+=[^\n(]{0,200}(?=\n) | [\w.-]{1,80}\t                                   # settings
      | [A-Z][A-Z-]{1,40}[:;]\S                                                                    # calendars, cards
      | \ {0,8}(?:-\w,\ )?--?[A-Za-z][\w.-]{0,60}\ +[^\n]{4,160}(?=\n\ {0,8}-)                   # options, a line each
      | [\ \t]{0,64}(?: \[[^\n]{1,80}\](?=\n) | ["'][^"'\n]{1,80}["'](?::\ |,?(?=\n))
          | (?:-\ |export\ )?[\w./-]{1,80}(?:=[^\s(]{0,400} | :(?:\ +(?:\S{1,80}\ ){0,3}\S{0,200}[^\s.?!,])?)(?=\n)
          | <[\w:.-]{1,40}(?:\ [^<>\n]{0,200})?>(?:[^<\n]{0,60}</[\w:.-]+>)?(?=\n) ))""",
    re.VERBOSE,
)
_LEAST_LINES, _LONG_RUN = 12, 60
_BLOB_BYTES = 400


def listing_lines(sheet: Sheet, section: Mask) -> Mask:
    data, sizes = sheet.data, sheet.sizes
    spaces = sheet.counts(data == 32) - sheet.indents * (data[sheet.feeds[:-1] + 1] == 32)
    filled = sizes - sheet.indents
    is_script = 2 * sheet.counts(data >= 0xE0) * 3 > filled if not sheet.text.isascii() else sheet.none()
    is_numeric = 4 * sheet.counts(data - 48 < 10) > filled
    is_blob = filled > _BLOB_BYTES
    if is_blob.any():
        closes_value = np.append(((data[:-1] == 34) | (data[:-1] == 39)) & ((data[1:] == 44) | (data[1:] == 58)), False)
        is_blob &= is_numeric | (30 * spaces < filled) & ~is_script | (40 * sheet.counts(closes_value) > filled)
    is_item = (spaces <= 2) & (filled < 200) & ~among(sheet.endings, b".:;,(){}[]") & (~is_script | (filled < 30))
    is_item &= (sheet.indents == 0) | (spaces == 0) | (sheet.openings == ord("-"))
    entries = (is_numeric | is_item | sheet.crowded_with(_ENTRY, 4)) & ~sheet.blank

    says_little = (
        sheet.blank | (filled <= 3) | among(sheet.openings, b"#;") & ~entries | sheet.having(re.compile(rb"\n *</"))
    )
    lines = np.flatnonzero(section & ~says_little)
    found: Mask = is_blob & section
    for begin, end in clusters(entries[lines], 4, min(_LONG_RUN, max(_LEAST_LINES, len(lines) // 2))):
        own, flags = filled[lines[begin:end]], entries[lines[begin:end]]
        is_dense = 3 * flags.sum() >= 2 * len(flags) and 2 * own[flags].sum() >= own.sum()
        if is_dense and (flags.sum() >= _LONG_RUN or 2 * flags.sum() >= len(lines)):
            found[lines[begin] : lines[end - 1] + 1] = True
    return found & section
