#include "score/terms.h"

#include <algorithm>
#include <numeric>

#include "core/error.h"
#include "score/string_numbers.h"

namespace pflash {
namespace {

constexpr uint64_t kBase = 0x9E3779B97F4A7C15;

enum Class { kLower = 1, kUpper = 2, kNumeral = 4, kUnderscore = 8, kHasNoSpaces = 16, kEnding = 32, kInflected = 64 };
constexpr int kSpaced = kLower | kUpper | kNumeral | kUnderscore;
enum Shape { kPlain, kUnspacedPair, kNumber, kCapitalised, kCapitals, kCode };

struct StemLetters {
  int64_t least, most;
};
constexpr StemLetters kInflectedStem{3, 5}, kOtherStem{4, 7};
constexpr int kLongestEnding = 3;  // letters
constexpr int kRareCharacter = 4;  // occurrences, up to which a Chinese character is a word on its own too

class WordFinder {
 public:
  WordFinder(std::u32string_view text, std::string_view classes, std::u16string_view lower_case)
      : text_(text), classes_(classes), lower_case_(lower_case) {}

  Words find() && {
    const int64_t size = text_.size();
    for (int64_t at = 0; at < size;) {
      const int own = class_at(at);
      if (own & kHasNoSpaces) add_unspaced(at);
      at = own & kSpaced ? add_spaced(at) : at + 1;
    }
    return std::move(words_);
  }

 private:
  size_t index_at(int64_t at) const { return std::min<size_t>(text_[at], classes_.size() - 1); }
  int class_at(int64_t at) const { return static_cast<size_t>(at) < text_.size() ? classes_[index_at(at)] : 0; }

  void add(int64_t begin, int64_t end, int64_t stem_end, Shape shape) {
    uint64_t key = 0;
    while (stem_end > begin) key = (key + lower_case_[index_at(--stem_end)]) * kBase;
    words_.places.add(begin, end), words_.shapes.push_back(shape), words_.keys.push_back(key * kBase);
  }

  // Returns its end.
  int64_t add_spaced(int64_t begin) {
    const int first = class_at(begin);
    int seen = first & ~kUpper;
    int64_t end = begin + 1;
    for (int next; (next = class_at(end)) & kSpaced; ++end) seen |= next;

    const bool is_number = (seen & kNumeral) && !((seen | first) & (kLower | kUpper));
    const bool is_serial = is_number && (class_at(begin - 2) & kUpper) && text_[begin - 1] == '-';
    const bool is_mixed = ((seen & kNumeral) && !is_number) || ((seen & kUpper) && (seen & kLower));
    if ((seen & kUnderscore) || is_mixed || is_serial) {
      add(begin, end, end, kCode);
    } else if (is_number) {
      add(begin, end, end, kNumber);
    } else {
      add(begin, end, stem_end(begin, end), seen & kUpper ? kCapitals : first & kUpper ? kCapitalised : kPlain);
    }
    return end;
  }

  int64_t stem_end(int64_t begin, int64_t end) const {
    const StemLetters letters = class_at(begin) & kInflected ? kInflectedStem : kOtherStem;
    const int64_t least = std::max(begin + letters.least, end - kLongestEnding);
    while (end > least && (class_at(end - 1) & kEnding)) --end;
    return std::min(end, begin + letters.most);
  }

  void add_unspaced(int64_t at) {
    if (occurrences_.empty()) {
      occurrences_.resize(classes_.size());
      for (size_t each = 0; each < text_.size(); ++each) ++occurrences_[index_at(each)];
    }
    const bool goes_on = class_at(at + 1) & kHasNoSpaces, is_alone = !goes_on && !(class_at(at - 1) & kHasNoSpaces);
    if (is_alone || occurrences_[index_at(at)] <= kRareCharacter) add(at, at + 1, at + 1, kUnspacedPair);
    if (goes_on) add(at, at + 2, at + 2, kUnspacedPair);
  }

  std::u32string_view text_;
  std::string_view classes_;
  std::u16string_view lower_case_;
  std::vector<int> occurrences_;  // by character, once needed
  Words words_;
};

}  // namespace

Numbering number_ranges(std::string_view data, size_t element_bytes, const Ranges& ranges) {
  const size_t count = ranges.begins.size();
  require(ranges.ends.size() == count, "every range needs a begin and an end");
  const int64_t elements = data.size() / element_bytes;
  StringNumbers numbers(count);
  Numbering numbering{Numbers(count), {}};
  for (size_t index = 0; index < count; ++index) {
    const int64_t begin = ranges.begins[index], end = ranges.ends[index];
    require(0 <= begin && begin <= end && end <= elements, "a range is outside the data");
    const size_t number = numbers.number(data.substr(begin * element_bytes, (end - begin) * element_bytes));
    if (number == numbering.firsts.size()) numbering.firsts.push_back(index);
    numbering.numbers[index] = number;
  }
  return numbering;
}

Postings count_postings(const Numbers& terms, const Numbers& segment_starts, int64_t term_count) {
  const auto is_within = [](const Numbers& values, int64_t end) {
    return std::all_of(values.begin(), values.end(), [end](int64_t value) { return value >= 0 && value < end; });
  };
  require(term_count >= 0 && is_within(terms, term_count), "a term is out of range");
  require(is_within(segment_starts, terms.size() + 1), "a segment is out of range");
  const auto for_each_word = [&](auto visit) {
    Numbers latest(term_count, -1);
    for (int64_t segment = 0; segment + 1 < static_cast<int64_t>(segment_starts.size()); ++segment) {
      for (int64_t word = segment_starts[segment]; word < segment_starts[segment + 1]; ++word) {
        visit(terms[word], segment, latest[terms[word]] != segment);
        latest[terms[word]] = segment;
      }
    }
  };
  Postings postings{Numbers(term_count + 1), {}, {}};
  for_each_word([&](int64_t term, int64_t, bool is_new) { postings.starts[term + 1] += is_new; });
  std::partial_sum(postings.starts.begin(), postings.starts.end(), postings.starts.begin());
  postings.segments.resize(postings.starts.back()), postings.counts.resize(postings.starts.back());
  Numbers ends = postings.starts;
  for_each_word([&](int64_t term, int64_t segment, bool is_new) {
    const int64_t posting = (ends[term] += is_new) - 1;
    postings.segments[posting] = segment, ++postings.counts[posting];
  });
  return postings;
}

Ranges spell_words(std::u32string_view text, std::string_view kinds) {
  const auto kind_at = [&](size_t at) -> int {
    return at < text.size() && text[at] < kinds.size() ? kinds[text[at]] : 0;
  };
  Ranges words;
  for (size_t begin = 0, end; begin < text.size(); begin = end) {
    const int kind = kind_at(begin);
    end = begin + 1;
    if (kind == kGap) continue;
    while (kind_at(end) == kind || (kind == kDigit && kind_at(end + 1) == kDigit && text[end] == '.')) ++end;
    for (; kind == kUnspaced && end - begin > 2; ++begin) words.add(begin, begin + 2);
    words.add(begin, end);
  }
  return words;
}

Words find_words(std::u32string_view text, std::string_view classes, std::u16string_view lower_case) {
  require(!classes.empty() && classes.size() == lower_case.size(), "the tables differ in length");
  return WordFinder(text, classes, lower_case).find();
}

}  // namespace pflash
