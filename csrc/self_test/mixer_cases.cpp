#include <tuple>

#include "self_test/twins.h"

namespace pflash::test {
namespace {

// How many rows each of two sequences gets in one call.
struct Call {
  Phase phase;
  int rows[2];
  bool sees_all = false;  // of its span, as a draft's block does
};

// Crosses tiles, chunks and pages at odd places, and ends with prefill on top of decode.
const std::vector<Call> kSchedule = {{Phase::Prefill, {150, 2}}, {Phase::Prefill, {1, 70}}, {Phase::Prefill, {131, 0}},
                                     {Phase::Decode, {1, 1}},    {Phase::Decode, {3, 0}},   {Phase::Prefill, {19, 64}}};

using Mixer = std::function<void(const Batch&, Rows projected, Rows out)>;

Floats run_schedule(Bench& bench, const std::vector<Call>& calls, size_t page_bytes, int state_floats, int in_width,
                    int out_width, const Mixer& mix) {
  constexpr int kPages = 3;
  std::vector<uint8_t*> pages;
  for (int page = 0; page < 2 * kPages; ++page) pages.push_back(bench.poisoned(page_bytes));
  float* states[2] = {bench.upload(Floats(state_floats)), bench.upload(Floats(state_floats))};
  const Floats inputs[2] = {bench.normal(kPages * kPageTokens * in_width), bench.normal(kPageTokens * in_width)};

  int lengths[2] = {};
  Floats results;
  for (const Call& call : calls) {
    Batch batch{call.phase, {}, {}};
    std::vector<RowInfo> rows;
    Floats values;
    for (int s = 0; s < 2; ++s) {
      if (call.rows[s] == 0) continue;
      const int span = static_cast<int>(batch.spans.size());
      batch.spans.push_back({static_cast<int>(rows.size()), call.rows[s], lengths[s], s * kPages, states[s]});
      const float* first = &inputs[s][lengths[s] * in_width];
      values.insert(values.end(), first, first + call.rows[s] * in_width);
      // A long prefill has rows that see each other, for the layers that let them.
      const bool is_long = batch.spans.back().sees_ahead = call.rows[s] > 100 && call.rows[s] < 200;
      for (int row = 0; row < call.rows[s]; ++row) {
        rows.push_back({0, lengths[s]++, span, is_long && row >= 20 && row < 130 ? 129 - row : 0});
      }
      for (int row = 1; call.sees_all && row <= call.rows[s]; ++row) rows.end()[-row].ahead = row - 1;
      batch.spans.back().sees_ahead |= call.sees_all;
    }
    batch.tables = {bench.upload(batch.spans), bench.upload(rows), bench.upload(pages)};
    const Rows out = bench.blank_rows(static_cast<int>(rows.size()), out_width, bench.backend.activation_type());
    mix(batch, bench.rows(values, in_width, out.type), out);
    for (const float value : bench.download(out)) results.push_back(value);
  }
  return results;
}

Work attention(AttentionShape shape, bool bias_and_norms, std::vector<Call> calls, TensorType keys = TensorType::F16,
               TensorType values = TensorType::F16, float bias_gain = 1) {
  return [=](Bench& bench) {
    Floats frequencies;
    for (int pair = 0; pair < shape.rotary_size / 2; ++pair)
      frequencies.push_back(std::pow(1e4f, -2.0f * pair / shape.rotary_size));
    const auto optional = [&](int size, float mean, float gain = 1) {
      Floats numbers = bench.normal(bias_and_norms ? size : 0, 0.3f, mean);
      for (float& number : numbers) number *= gain;
      return bias_and_norms ? bench.upload(numbers) : nullptr;
    };
    const size_t plane_bytes = 2 * shape.head_size * shape.kv_heads * kPageTokens;
    const AttentionLayer layer{shape,
                               optional(shape.projected_width(), 0, bias_gain),
                               optional(shape.head_size, 1.5f),
                               optional(shape.head_size, 1.5f),
                               bench.upload(frequencies),
                               1e-6f,
                               {keys, plane_bytes, row_bytes(keys, shape.head_size)},
                               {values, 2 * plane_bytes, row_bytes(values, shape.head_size)}};
    return run_schedule(
        bench, calls, 3 * plane_bytes, 1, shape.projected_width(), shape.heads * shape.head_size,
        [&](const Batch& batch, Rows projected, Rows out) { bench.backend.attention(layer, batch, projected, out); });
  };
}

Work delta_net(DeltaShape shape, std::vector<Call> calls) {
  return [=](Bench& bench) {
    const DeltaLayer layer = random_delta_net(bench, shape, 64);
    return run_schedule(
        bench, calls, 1, 64 + shape.state_floats(), shape.projected_width(), shape.value_heads * shape.value_size,
        [&](const Batch& batch, Rows projected, Rows out) { bench.backend.delta_net(layer, batch, projected, out); });
  };
}

// The states of two nets in two sequences, after some of their rows. Those are decoded, or tried with more and kept.
Work kept_states(DeltaShape shape, bool are_tried) {
  return [=](Bench& bench) {
    const int floats = shape.state_floats(), width = round_up(shape.projected_width(), 64);
    DeltaStack stack{{random_delta_net(bench, shape, 0), random_delta_net(bench, shape, floats)}, nullptr};
    stack.on_device = bench.upload(stack.layers);
    float* states = bench.upload(bench.normal(4 * floats, 0.1f));
    const auto batch_of = [&](int first, int second, bool is_tentative) {
      std::vector<Span> spans = {{0, first, 0, 0, states}, {20, second, 0, 0, states + 2 * floats}};
      for (Span& span : spans) span.is_tentative = is_tentative;
      return Batch{Phase::Decode, spans, {bench.upload(spans), nullptr, nullptr}};
    };
    Rows projected = bench.rows(bench.normal(24 * 2 * width), 2 * width, bench.backend.activation_type());
    projected.width = width;
    const Rows out = bench.blank_rows(24, shape.mixed_width(), projected.type);
    Rows own = projected;
    for (const DeltaLayer& layer : stack.layers) {
      bench.backend.delta_net(layer, are_tried ? batch_of(20, 4, true) : batch_of(18, 2, false), own, out);
      own.data = static_cast<uint8_t*>(own.data) + row_bytes(own.type, width);
    }
    if (are_tried) bench.backend.advance_states(stack, batch_of(18, 2, false), projected);
    return bench.download({states, TensorType::F32, 4, floats, floats});
  };
}

Floats shifted_rows(Bench& bench) {
  const Batch batch = [&] {
    const std::vector<Span> spans = {{0, 3, 0, 0, bench.upload(bench.normal(96))},
                                     {3, 1, 0, 0, bench.upload(bench.normal(96))}};
    return Batch{Phase::Decode,
                 spans,
                 {bench.upload(spans), bench.upload<RowInfo>({{0, 0, 0}, {0, 1, 0}, {0, 2, 0}, {0, 0, 1}}), nullptr}};
  }();
  const RowShift shift{bench.upload(bench.normal(96, 0.2f, 1)), 1e-6f};
  const Rows out = bench.blank_rows(4, 96, TensorType::F32);
  for (int call = 0; call < 2; ++call) {
    bench.backend.shift_rows(shift, batch, bench.rows(bench.normal(4 * 96), 96, TensorType::F32), out);
  }
  return bench.download(out);
}

}  // namespace

DeltaLayer random_delta_net(Bench& bench, DeltaShape shape, size_t state_offset) {
  Floats rates;  // from a memory of hundreds of tokens to none at all
  for (int head = 0; head < shape.value_heads; ++head) rates.push_back(-std::pow(8.0f, head - 3.0f));
  return {shape,
          bench.upload(bench.normal(shape.taps * shape.channels(), 0.5f)),
          bench.upload(rates),
          bench.upload(bench.normal(shape.value_heads)),
          bench.upload(bench.normal(shape.value_size, 0.2f, 1)),
          1e-6f,
          state_offset};
}

void mixer_cases(Twins& twins) {
  const bool halves = twins.fast.activation_type() == TensorType::F16;
  const std::vector<Call> whole = {{Phase::Prefill, {600, 0}}};
  const auto in_two = [](int first) {
    return std::vector<Call>{{Phase::Prefill, {first, 0}}, {Phase::Prefill, {600 - first, 0}}};
  };

  std::vector<Call> singly(13, {Phase::Decode, {1, 0}});
  singly[0] = {Phase::Prefill, {58, 0}};
  const std::vector<Call> together = {singly[0], {Phase::Decode, {12, 0}}};

  const AttentionShape shapes[] = {{9, 3, 64, 64, true, false},
                                   {2, 2, 128, 128, false, false, 1.2f},
                                   {6, 1, 256, 64, false, true},
                                   {20, 1, 64, 32, false, true},
                                   {4, 2, 256, 256, false, false, 1, 70, Projects::KeysAndValues, true, true},
                                   {2, 1, 64, 64, false, false, 1, 9},
                                   {2, 1, 512, 512, false, false, 1, 0, Projects::Keys, true, true}};
  for (const AttentionShape& shape : shapes) {
    const std::string name = "attention, " + std::to_string(shape.heads) + " heads of " +
                             std::to_string(shape.head_size) + ", window " + std::to_string(shape.window);
    twins.compare(name, shape.head_size, halves ? 6e-3 : 1e-4, attention(shape, !shape.adjacent_pairs, kSchedule));
    twins.expect_identical(name + ", whole and in chunks", attention(shape, true, whole),
                           attention(shape, true, in_two(213)));
    twins.expect_identical(name + ", decoded singly and together", attention(shape, true, singly),
                           attention(shape, true, together));
  }
  const std::vector<Call> blocks = {
      {Phase::Decode, {8, 8}, true}, {Phase::Prefill, {247, 52}}, {Phase::Decode, {8, 32}, true}};
  for (const int window : {0, 40}) {
    AttentionShape shape{8, 2, 128, 128, false, false, 1, window};
    shape.sees_ahead = true;
    twins.compare("attention of a draft's blocks, window " + std::to_string(window), 128, halves ? 6e-3 : 1e-4,
                  attention(shape, true, blocks));
  }
  // A value that rounds the other way on one side is a whole step off, so the inputs are kept exact: nothing is turned.
  using Type = TensorType;
  for (auto [index, keys, values] : {std::tuple{0, Type::Q4_0, Type::Q8_0},
                                     {1, Type::Q8_0, Type::BF16},
                                     {1, Type::F16, Type::Q4_0},
                                     {2, Type::Q4_0, Type::Q4_0},
                                     {5, Type::Q8_0, Type::Q8_0},
                                     {6, Type::Q8_0, Type::Q4_0}}) {
    AttentionShape shape = shapes[index];
    shape.rotary_size = 0, shape.norms_values = false;
    twins.compare("attention, KV types " + std::to_string(static_cast<int>(keys)) + " and " +
                      std::to_string(static_cast<int>(values)),
                  shape.head_size, halves ? 6e-3 : 1e-4, attention(shape, false, kSchedule, keys, values));
  }
  if (!halves) {
    twins.compare("attention to values past F16", 64, 1e-4,
                  attention(shapes[0], true, together, Type::F16, Type::F16, 0x1p18f));
  }
  twins.compare("shifted rows", 96, 1e-5, shifted_rows);

  const DeltaShape delta{2, 6, 128, 128, 4};
  twins.compare("delta net", 6 * 128, halves ? 2e-2 : 1e-3, delta_net(delta, kSchedule));
  if (!twins.is_short)
    twins.compare("delta net, many chunks", 6 * 128, halves ? 2e-2 : 1e-3,
                  delta_net(delta, {{Phase::Prefill, {5, 0}}, {Phase::Prefill, {500, 3}}}));
  twins.expect_identical("delta net, whole and in chunks", delta_net(delta, whole), delta_net(delta, in_two(192)));
  twins.expect_identical("delta net, decoded singly and together", delta_net(delta, singly),
                         delta_net(delta, together));
  twins.expect_identical("delta nets, decoded and kept afterwards", kept_states(delta, false),
                         kept_states(delta, true));
}

}  // namespace pflash::test
