// Finds, numbers and counts the words of a text. What counts as a letter is in tables that the caller makes.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

namespace pflash {

using Numbers = std::vector<int64_t>;

struct Ranges {
  Numbers begins, ends;

  void add(int64_t begin, int64_t end) { begins.push_back(begin), ends.push_back(end); }
};

struct Numbering {
  Numbers numbers;  // per range. Equal ones have the same, and they count up from 0 in the order of first use
  Numbers firsts;   // per number, the first range that has it
};

// The ranges are of elements of `element_bytes` each.
Numbering number_ranges(std::string_view data, size_t element_bytes, const Ranges& ranges);

// A posting is one term in one segment. They are ordered by term, then by segment.
struct Postings {
  Numbers starts;  // of each term's, then their count
  Numbers segments, counts;
};

// `segment_starts` ends with the end of the last segment.
Postings count_postings(const Numbers& terms, const Numbers& segment_starts, int64_t term_count);

// As the ranker reads them: runs of one kind of character, and in scripts without spaces any two neighbours. A dot
// between two digits is a digit.
enum Kind : uint8_t { kGap, kDigit, kUnspaced };
Ranges spell_words(std::u32string_view text, std::string_view kinds);

// As the closure reads them. See pflash/compression/closure/terms.py for the classes and shapes.
struct Words {
  Ranges places;
  Numbers shapes;
  std::vector<uint64_t> keys;  // hashes of the stems in lower case
};

// A character past the tables reads as their last.
Words find_words(std::u32string_view text, std::string_view classes, std::u16string_view lower_case);

}  // namespace pflash
