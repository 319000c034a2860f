#include "self_test/twins.h"

namespace pflash::test {
namespace {

constexpr int kRows = 8, kWidth = 320;

Work mixed_rows(int taps, bool is_plain, Write write) {
  return [=](Bench& bench) {
    const auto floats = [&](int width) { return bench.rows(bench.normal(kRows * width), width, TensorType::F32); };
    RowMix mix{4, taps, bench.upload(bench.normal(taps * kWidth)), {}, nullptr, 1e-6f};
    if (!is_plain) mix.changes = floats(taps * kWidth / 16), mix.norm = bench.upload(bench.normal(kWidth, 0.2f, 1));
    const Rows out =
        write == Write::Add ? floats(kWidth) : bench.blank_rows(kRows, kWidth, bench.backend.activation_type());
    bench.backend.mix_rows(mix, floats(kWidth), out, write);
    return bench.download(out);
  };
}

// The first row has ties, the second a NaN, and the third all its best tokens side by side at the end.
Work shortlists(int vocabulary) {
  return [=](Bench& bench) {
    constexpr int kCount = 16;
    Floats logits = bench.normal(3 * vocabulary, 3);
    for (int token = 0; token < vocabulary; ++token) logits[token] = std::round(logits[token]);
    logits[vocabulary + 5] = NAN;
    for (int place = 1; place <= 20; ++place) logits.end()[-place] = 30 + place;
    std::vector<RatedToken> best(3 * kCount);
    const ShortlistTask task{bench.rows(logits, vocabulary, TensorType::F32), kCount, bench.upload(best)};
    bench.backend.shortlist(task);
    bench.backend.download(best.data(), task.best, best.size() * sizeof(RatedToken));
    Floats results;
    for (const RatedToken& it : best) results.insert(results.end(), {static_cast<float>(it.token), it.logit});
    return results;
  };
}

}  // namespace

void drafting_cases(Twins& twins) {
  twins.compare("mixed rows", kWidth, 1e-3, mixed_rows(2, false, Write::Replace));
  twins.compare("mixed rows, added", kWidth, 1e-5, mixed_rows(3, false, Write::Add));
  twins.compare("mixed rows, only scaled", kWidth, 1e-3, mixed_rows(1, true, Write::Replace));
  twins.compare("a shortlist", 2, 0, shortlists(1001));
  if (!twins.is_short) twins.compare("a shortlist of a large vocabulary", 2, 0, shortlists(270001));
}

}  // namespace pflash::test
