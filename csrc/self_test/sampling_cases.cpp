#include <numeric>

#include "model/logits.h"
#include "self_test/twins.h"

namespace pflash::test {
namespace {

constexpr int kDraws = 12;

// Some rows have ties, changes or a mask. The last but one has a NaN, and the last allows nothing.
Work draws(int vocabulary, DrawRule rule) {
  return [=](Bench& bench) {
    const std::shared_ptr<Backend> borrowed(&bench.backend, [](Backend*) {});
    DeviceLogits logits(borrowed, std::make_shared<DeviceLogits::Memory>(), kDraws, vocabulary);
    const Floats shared = bench.normal(vocabulary, 3);
    std::vector<DrawOrder> orders(kDraws, {rule, {}, {}});
    std::vector<const DrawOrder*> listed;
    for (int row = 0; row < kDraws; ++row) {
      Floats values = shared;
      DrawOrder& order = orders[row];
      order.rule.position = row;
      for (int token = 0; token < vocabulary; ++token) {
        if (row % 4 == 1) values[token] = std::round(values[token]);
        if (row % 3 == 0 && token % 97 == row) order.changes.push_back({token, 9, 1.3f, 0.5f});
        if (row % 2 == 1 && token % 8 == 0) order.allowed.push_back(row < kDraws - 1 ? bench.random() : 0);
      }
      if (row == kDraws - 2) values.back() = NAN;
      bench.backend.upload(logits.rows().row<float>(row), values.data(), sizeof(float) * vocabulary);
      listed.push_back(&order);
    }
    std::vector<int> rows(kDraws);
    std::iota(rows.begin(), rows.end(), 0);
    Floats tokens;
    const Drawing drawing = logits.draw(rows, listed);
    std::vector<RowInfo> fed(kDraws);
    RowInfo* on_device = bench.upload(fed);
    bench.backend.feed_tokens(drawing.on_device, on_device, kDraws);
    for (const int token : drawing.tokens()) tokens.push_back(token + 2);  // errors are relative, so not 0
    bench.backend.download(fed.data(), on_device, sizeof(RowInfo) * kDraws);
    for (const RowInfo& row : fed) tokens.push_back(row.token + 2);
    return tokens;
  };
}

}  // namespace

void sampling_cases(Twins& twins) {
  const DrawRule rules[] = {
      {0, 0, 1, 0, 1, 0}, {0.7f, 20, 0.8f, 0.05f, 2, 0}, {1, 0, 1, 0, 3, 0},      {2, 0, 0.3f, 0, 4, 0},
      {5, 1, 1, 0, 5, 0}, {50, 1500, 0.9f, 0, 6, 0},     {1.5f, 0, 0, 0.2f, 7, 0}};
  for (const int vocabulary : {1001, 270001}) {  // the second has more segments than a GPU's block has threads
    if (twins.is_short && vocabulary > 1001) continue;
    for (const DrawRule& rule : rules) {
      twins.compare("draws from " + std::to_string(vocabulary) + ", rule " + std::to_string(rule.seed), 1, 0,
                    draws(vocabulary, rule));
    }
  }
}

}  // namespace pflash::test
