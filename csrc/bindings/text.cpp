// The words, lines and sentences of a text, as arrays, and the tokens of known words.
#include "bindings/binding.h"
#include "core/error.h"
#include "score/lines.h"
#include "score/word_tokens.h"

namespace pflash {
namespace {

constexpr size_t kShortInput = 1 << 13;  // elements. Winning the GIL back would take longer than the work

template <class Work>
auto without_gil(size_t input, Work work) {
  if (input < kShortInput) return work();
  const py::gil_scoped_release released;
  return work();
}

template <class Character, class T>
std::basic_string_view<Character> view_of(const Array<T>& array) {
  static_assert(sizeof(Character) == sizeof(T));
  return {reinterpret_cast<const Character*>(array.data()), static_cast<size_t>(array.size())};
}

// It takes the values over.
template <class T>
Array<T> array_of(std::vector<T>& values) {
  auto held = std::make_unique<std::vector<T>>(std::move(values));
  const py::capsule owner(held.get(), [](void* vector) { delete static_cast<std::vector<T>*>(vector); });
  const std::vector<T>& kept = *held.release();
  return Array<T>(kept.size(), kept.data(), owner);
}

template <class... Vectors>
py::tuple arrays_of(Vectors&... vectors) {
  return py::make_tuple(array_of(vectors)...);
}

void bind_word_tokens(py::module_& module) {
  py::class_<WordLookup>(module, "WordLookup").def_readonly("groups", &WordLookup::groups);
  py::class_<WordTokens>(module, "WordTokens")
      .def(py::init<std::string_view, std::string_view>())
      .def("look_up",
           [](WordTokens& table, const std::vector<std::string_view>& texts) {
             size_t bytes = 0;
             for (const std::string_view text : texts) bytes += text.size();
             return without_gil(bytes, [&] { return table.look_up(texts); });
           })
      .def("finish",
           [](WordTokens& table, const WordLookup& lookup, const Array<int>& tokens, const Array<int64_t>& ends,
              const Array<int64_t>& lengths) {
             const Encodings groups{to_vector(tokens), to_vector(ends)};
             const Numbers covered = to_vector(lengths);
             Encodings found = without_gil(lookup.words.size(), [&] { return table.finish(lookup, groups, covered); });
             return arrays_of(found.tokens, found.ends);
           })
      .def("memory", &WordTokens::memory);
}

}  // namespace

void bind_text(py::module_& module) {
  bind_word_tokens(module);
  module.def("number_ranges", [](const py::array& data, const Array<int64_t>& begins, const Array<int64_t>& ends) {
    require(data.flags() & py::array::c_style, "the data is not in one piece");
    const std::string_view bytes(static_cast<const char*>(data.data()), data.nbytes());
    const size_t element_bytes = std::max<size_t>(1, data.itemsize());
    const Ranges ranges{to_vector(begins), to_vector(ends)};
    Numbering found = without_gil(ranges.begins.size(), [&] { return number_ranges(bytes, element_bytes, ranges); });
    return arrays_of(found.numbers, found.firsts);
  });
  module.def("count_postings", [](const Array<int64_t>& of_word, const Array<int64_t>& segments, int64_t term_count) {
    const Numbers terms = to_vector(of_word), starts = to_vector(segments);
    Postings found = without_gil(terms.size(), [&] { return count_postings(terms, starts, term_count); });
    return arrays_of(found.starts, found.segments, found.counts);
  });
  module.def("spell_words", [](const Array<uint32_t>& characters, std::string_view kinds) {
    const auto text = view_of<char32_t>(characters);
    Ranges found = without_gil(text.size(), [&] { return spell_words(text, kinds); });
    return arrays_of(found.begins, found.ends);
  });
  module.def("find_words", [](const Array<uint32_t>& characters, std::string_view classes, const Array<uint16_t>& low) {
    const auto text = view_of<char32_t>(characters);
    const auto lower_case = view_of<char16_t>(low);
    Words found = without_gil(text.size(), [&] { return find_words(text, classes, lower_case); });
    return arrays_of(found.places.begins, found.places.ends, found.shapes, found.keys);
  });
  module.def("find_lines", [](const Array<uint32_t>& characters) {
    const auto text = view_of<char32_t>(characters);
    Lines found = without_gil(text.size(), [&] { return find_lines(text); });
    return arrays_of(found.starts, found.filled.begins, found.filled.ends, found.indents);
  });
  module.def(
      "sentence_ends",
      [](std::string_view text, bool at_any_line) {
        Numbers ends = without_gil(text.size(), [&] { return sentence_ends(text, at_any_line); });
        return array_of(ends);
      },
      py::arg("text"), py::arg("at_any_line"));
  module.def("lines_or_sentences", [](std::string_view text, size_t longest) {
    Ranges found = without_gil(text.size(), [&] { return lines_or_sentences(text, longest); });
    return arrays_of(found.begins, found.ends);
  });
}

}  // namespace pflash
