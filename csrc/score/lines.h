// Finds the lines and sentences of a text.
#pragma once

#include "score/terms.h"

namespace pflash {

struct Lines {
  Numbers starts;   // then the end of the last line feed
  Ranges filled;    // without the space around them. A blank line's range is empty, and lies at its line feed
  Numbers indents;  // in columns, or -1 for a blank line
};

// Only lines that a line feed ends count.
Lines find_lines(std::u32string_view text);

// In UTF-8: after a stop and the space that follows it, and after a blank line. Any other line break may only wrap a
// line, and counts only `at_any_line`.
Numbers sentence_ends(std::string_view text, bool at_any_line);

// In UTF-8: the lines, and in place of one of over `longest` bytes its sentences. None has space around it.
Ranges lines_or_sentences(std::string_view text, size_t longest);

}  // namespace pflash
