// Remembers the tokens of each different word, so that a tokenizer need only encode the new ones.
#pragma once

#include <array>
#include <mutex>

#include "score/string_numbers.h"
#include "score/terms.h"

namespace pflash {

// Some texts as words, and what is still to be encoded of them.
struct WordLookup {
  std::vector<int> words;
  Numbers text_ends;  // in words
  // The new words, end to end in groups within which they stay apart.
  std::vector<std::string> groups;
  std::vector<int> new_words;
};

// The tokens of several texts, end to end.
struct Encodings {
  std::vector<int> tokens;
  Numbers ends;
};

// Threads may share it.
class WordTokens {
 public:
  // A word ends where one of these bytes follows a letter, or a digit, of ASCII. No token may span such a place.
  WordTokens(std::string_view after_letter, std::string_view after_digit);

  WordLookup look_up(const std::vector<std::string_view>& texts);
  // `lengths` has the bytes that each of the groups' tokens covers.
  Encodings finish(const WordLookup& lookup, const Encodings& groups, const Numbers& lengths);
  size_t memory();

 private:
  struct Word {
    int first_token = 0, tokens = -1;  // -1 until it is encoded
    uint64_t lookup = 0;               // the latest that found it new
  };

  bool is_cut(char before, char after) const {
    return closes_[static_cast<uint8_t>(before)] & opens_[static_cast<uint8_t>(after)];
  }
  size_t word_end(std::string_view text, size_t begin) const;
  void add(std::string_view word, WordLookup& lookup);
  void learn(const WordLookup& lookup, const Encodings& groups, const Numbers& lengths);

  std::array<uint8_t, 256> closes_{}, opens_{};  // a bit for letters, and one for digits
  std::mutex mutex_;
  StringNumbers numbers_;
  std::vector<Word> words_;
  std::vector<int> tokens_;
  uint64_t lookups_ = 0;
};

}  // namespace pflash
