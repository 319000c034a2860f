#include "score/lines.h"

#include <algorithm>

namespace pflash {
namespace {

constexpr int kTabColumns = 8;
constexpr std::string_view kChineseStops[] = {"。", "！", "？"}, kOtherStops[] = {"।", "؟"};

bool is_filled(char32_t sign) { return sign > ' ' && sign != 0xA0 && sign != 0x3000 && sign != 0xFEFF; }
bool is_space(char byte) { return byte == ' ' || (byte >= '\t' && byte <= '\r'); }

// These return where it ends, or 0 if none begins `at` that byte.

size_t spaced_stop(std::string_view text, size_t at) {
  if (text[at] != '.' && text[at] != '!' && text[at] != '?') return 0;
  if (++at < text.size() && std::string_view("\"')]").find(text[at]) != text.npos) ++at;
  return at < text.size() && is_space(text[at]) ? at : 0;
}

template <size_t Count>
size_t unspaced_stop(std::string_view text, size_t at, const std::string_view (&stops)[Count]) {
  if (static_cast<uint8_t>(text[at]) < 0xC0) return 0;
  for (const std::string_view stop : stops) {
    if (text.substr(at, stop.size()) == stop) return at + stop.size();
  }
  return 0;
}

size_t blank_line(std::string_view text, size_t at) {
  if (text[at] != '\n') return 0;
  for (++at; at < text.size() && (text[at] == ' ' || text[at] == '\t' || text[at] == '\r');) ++at;
  return at < text.size() && text[at] == '\n' ? at + 1 : 0;
}

size_t past_spaces(std::string_view text, size_t at) {
  while (at < text.size() && is_space(text[at])) ++at;
  return at;
}

}  // namespace

Lines find_lines(std::u32string_view text) {
  Lines lines{{0}, {}, {}};
  for (size_t start = 0, feed; (feed = text.find('\n', start)) != text.npos; start = feed + 1) {
    size_t first = start, last = feed;
    int64_t columns = 0;
    for (; first < feed && !is_filled(text[first]); ++first) columns += text[first] == '\t' ? kTabColumns : 1;
    while (last > first && !is_filled(text[last - 1])) --last;
    lines.starts.push_back(feed + 1), lines.filled.add(first, last);
    lines.indents.push_back(first < feed ? columns : -1);
  }
  return lines;
}

Numbers sentence_ends(std::string_view text, bool at_any_line) {
  Numbers ends;
  for (size_t at = 0; at < text.size();) {
    size_t end = spaced_stop(text, at);
    end += end > 0;
    if (!end) end = blank_line(text, at);
    if (!end) end = unspaced_stop(text, at, kChineseStops);
    if (!end) end = unspaced_stop(text, at, kOtherStops);
    if (!end && at_any_line && text[at] == '\n') end = at + 1;
    if (end) ends.push_back(end);
    at = end ? end : at + 1;
  }
  return ends;
}

Ranges lines_or_sentences(std::string_view text, size_t longest) {
  Ranges found;
  for (size_t begin = 0; (begin = past_spaces(text, begin)) < text.size();) {
    std::string_view upto = text.substr(0, text.find('\n', begin));
    while (is_space(upto.back())) upto.remove_suffix(1);
    for (size_t at = upto.size() - begin > longest ? begin : upto.size(); at < upto.size(); ++at) {
      if (const size_t end = std::max(spaced_stop(upto, at), unspaced_stop(upto, at, kChineseStops))) {
        found.add(begin, end);
        begin = past_spaces(upto, end), at = begin - 1;
      }
    }
    if (begin < upto.size()) found.add(begin, upto.size());
    begin = upto.size();
  }
  return found;
}

}  // namespace pflash
