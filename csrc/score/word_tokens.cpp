#include "score/word_tokens.h"

#include <algorithm>

#include "core/error.h"

namespace pflash {
namespace {

constexpr uint8_t kLetter = 1, kNumeral = 2;
constexpr size_t kGroupBytes = 512;  // the tokenizer's threads each take a group at a time

}  // namespace

WordTokens::WordTokens(std::string_view after_letter, std::string_view after_digit) {
  for (int letter = 0; letter < 26; ++letter) closes_['a' + letter] = closes_['A' + letter] = kLetter;
  for (int digit = 0; digit < 10; ++digit) closes_['0' + digit] = kNumeral;
  for (const uint8_t byte : after_letter) opens_[byte] |= kLetter;
  for (const uint8_t byte : after_digit) opens_[byte] |= kNumeral;
}

size_t WordTokens::word_end(std::string_view text, size_t begin) const {
  size_t end = begin + 1;
  while (end < text.size() && !is_cut(text[end - 1], text[end])) ++end;
  return end;
}

WordLookup WordTokens::look_up(const std::vector<std::string_view>& texts) {
  const std::lock_guard lock(mutex_);
  ++lookups_;
  WordLookup lookup;
  for (const std::string_view text : texts) {
    for (size_t begin = 0, end; begin < text.size(); begin = end) {
      end = word_end(text, begin);
      add(text.substr(begin, end - begin), lookup);
    }
    lookup.text_ends.push_back(lookup.words.size());
  }
  return lookup;
}

void WordTokens::add(std::string_view word, WordLookup& lookup) {
  const int number = numbers_.number(word);
  if (static_cast<size_t>(number) >= words_.size()) words_.resize(number + 1);
  lookup.words.push_back(number);
  if (words_[number].tokens >= 0 || words_[number].lookup == lookups_) return;
  words_[number].lookup = lookups_;
  auto& groups = lookup.groups;
  if (groups.empty() || groups.back().size() >= kGroupBytes || !is_cut(groups.back().back(), word[0]))
    groups.emplace_back();
  groups.back() += word;
  lookup.new_words.push_back(number);
}

void WordTokens::learn(const WordLookup& lookup, const Encodings& groups, const Numbers& lengths) {
  const Numbers& ends = groups.ends;
  const int64_t count = groups.tokens.size();
  require(ends.size() == lookup.groups.size() && std::is_sorted(ends.begin(), ends.end()) &&
              (ends.empty() || ends.back() == count) && lengths.size() == groups.tokens.size(),
          "each group needs its tokens, and each token a length");
  auto number = lookup.new_words.begin();
  int64_t token = 0;
  for (size_t index = 0; index < ends.size(); ++index) {
    const std::string_view group = lookup.groups[index];
    for (size_t end = 0, covered = 0; end < group.size(); ++number) {
      end = word_end(group, end);
      const int64_t first = token;
      while (token < ends[index] && (covered < end || end == group.size())) covered += lengths[token++];
      Word& word = words_.at(*number);
      if (word.tokens >= 0) continue;  // another thread was sooner
      word.first_token = static_cast<int>(tokens_.size());
      tokens_.insert(tokens_.end(), groups.tokens.begin() + first, groups.tokens.begin() + token);
      word.tokens = static_cast<int>(token - first);
    }
  }
}

Encodings WordTokens::finish(const WordLookup& lookup, const Encodings& groups, const Numbers& lengths) {
  const std::lock_guard lock(mutex_);
  learn(lookup, groups, lengths);
  Encodings texts;
  int64_t at = 0;
  for (const int64_t end : lookup.text_ends) {
    for (; at < end; ++at) {
      const Word& word = words_.at(lookup.words[at]);
      for (int token = 0; token < word.tokens; ++token) texts.tokens.push_back(tokens_[word.first_token + token]);
    }
    texts.ends.push_back(texts.tokens.size());
  }
  return texts;
}

size_t WordTokens::memory() {
  const std::lock_guard lock(mutex_);
  return numbers_.memory() + sizeof(Word) * words_.size() + sizeof(int) * tokens_.size();
}

}  // namespace pflash
