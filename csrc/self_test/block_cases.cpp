// Work for which a GPU has kernels of its own: large products, and products joined with the operations after them.
#include "self_test/random_matrix.h"

namespace pflash::test {
namespace {

struct Network {
  RandomMatrix gate_then_up, down;
  const float* norm;
  Rows scratch;

  Network(Bench& bench, std::vector<Type> types, int width, int hidden, int tokens)
      : gate_then_up(bench, types, hidden, width),
        down(bench, {types[0]}, width, hidden),
        norm(bench.upload(bench.normal(width, 0.02f, 0.1f))),
        scratch(bench.blank_rows(tokens, 2 * hidden, bench.backend.activation_type())) {}

  void add_to(Rows residual, Backend& backend, Phase phase) const {
    backend.add_network(*gate_then_up.matrix, *down.matrix, Operand::normed(residual, norm, 1e-5f), scratch, residual,
                        phase);
  }
};

Work prefilled_product(int rows, int tokens, Type type, Write write) {
  return [=](Bench& bench) {
    constexpr int kWidth = 1056;
    const RandomMatrix weights(bench, {Type::Q8_0}, rows, kWidth);
    const Rows in = bench.rows(bench.normal(tokens * kWidth), kWidth, bench.backend.activation_type());
    const Rows out = write == Write::Add ? bench.rows(bench.normal(tokens * rows), rows, type)
                                         : bench.blank_rows(tokens, rows, type == Type::F32 ? type : in.type);
    bench.backend.matmul(*weights.matrix, Operand::plain(in), out, write, Phase::Prefill);
    return bench.download(out);
  };
}

Work prefilled_network(std::vector<Type> types, int width, int hidden, int tokens) {
  return [=](Bench& bench) {
    const Network network(bench, types, width, hidden, tokens);
    const Rows residual = bench.rows(bench.normal(tokens * width, 0.01f), width, Type::F32);
    network.add_to(residual, bench.backend, Phase::Prefill);
    return bench.download(residual);
  };
}

// Steps of a block with a delta net. A GPU records them once it has seen a few.
Work decoded_block(int width, int streams, bool is_replayed) {
  return [=](Bench& bench) {
    Backend& backend = bench.backend;
    const DeltaShape shape{2, 6, 128, 128, 4};
    const DeltaLayer layer = random_delta_net(bench, shape, 0);
    const RandomMatrix in(bench, {Type::IQ4_XS}, shape.projected_width(), width);
    const RandomMatrix out(bench, {Type::Q4_K}, width, shape.mixed_width());
    const Network network(bench, {Type::Q4_0, Type::Q4_0}, width, 2816, streams);
    Batch batch{Phase::Decode, {}, {}};
    for (int row = 0; row < streams; ++row)
      batch.spans.push_back({row, 1, 0, 0, bench.upload(Floats(shape.state_floats()))});
    batch.tables.spans = bench.upload(batch.spans);
    const Rows residual = bench.rows(bench.normal(streams * width), width, Type::F32);
    const Rows projected = bench.blank_rows(streams, shape.projected_width(), backend.activation_type());
    const Rows mixed = bench.blank_rows(streams, shape.mixed_width(), projected.type);
    const auto step = [&] {
      backend.matmul(*in.matrix, Operand::normed(residual, network.norm, 1e-5f), projected, Write::Replace,
                     Phase::Decode);
      backend.delta_net(layer, batch, projected, mixed);
      backend.matmul(*out.matrix, Operand::plain(mixed), residual, Write::Add, Phase::Decode);
      network.add_to(residual, backend, Phase::Decode);
    };
    for (int i = 0; i < 6; ++i) is_replayed ? backend.replay({reinterpret_cast<uintptr_t>(&bench)}, step) : step();
    Floats results;
    for (const Rows rows : {residual, projected, network.scratch}) {
      for (const float value : bench.download(rows)) results.push_back(value);
    }
    return results;
  };
}

}  // namespace

void block_cases(Twins& twins) {
  if (!twins.fast.card_memory()) return;
  constexpr double kTolerance = 5e-3;  // a few roundings to F16
  twins.compare("a long prefill of a network", 96, kTolerance,
                prefilled_network({Type::Q8_0, Type::F16}, 96, 160, 2200));
  if (twins.is_short) return;
  twins.compare("a network of many tiles", 320, kTolerance,
                prefilled_network({Type::IQ4_NL, Type::IQ4_NL}, 320, 2080, 2480));
  for (const auto& [type, write] :
       {std::pair{Type::F16, Write::Replace}, {Type::F32, Write::Replace}, {Type::F32, Write::Add}}) {
    twins.compare("a product that fills a large card", 1529, kTolerance, prefilled_product(1529, 4190, type, write));
  }
  for (const auto& [width, streams] : {std::pair{512, 1}, {5120, 1}, {2304, 11}, {1024, 40}}) {
    twins.expect_identical("a block of width " + std::to_string(width) + ", replayed and not",
                           decoded_block(width, streams, true), decoded_block(width, streams, false));
  }
}

}  // namespace pflash::test
