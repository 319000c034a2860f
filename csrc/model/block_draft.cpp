#include "model/block_draft.h"

#include <algorithm>
#include <numeric>

namespace pflash {

constexpr int kMostBlockRows = 64;  // in decode, a row sees less than a tile of keys ahead
constexpr int kMostRows = 128;      // of one pass; a GPU reads the weights again for more anyway

DraftTaps::DraftTaps(Weights& weights, const TensorMap& tensors, const DecoderShape& shape, int first_block,
                     int end_block)
    : shrink_(weights.vector(tensors, "draft.shrink", shape.width)) {
  for (const int block : shape.draft->taps) {
    require(block >= 0 && block <= shape.loaded_layers, "a draft taps a block that the model lacks");
    if (std::max(block, 1) <= first_block || block > end_block) continue;
    matrices_[block] = weights.matrix(tensors, "draft.tap." + std::to_string(block), shape.width, shape.width);
  }
}

void DraftTaps::read(Backend& backend, int block, Rows residual, Rows features, Phase phase, Scratch& scratch) const {
  if (block == 0) backend.zero(features.data, sizeof(float) * features.count * features.width);
  const auto found = matrices_.find(block);
  if (found == matrices_.end()) return;
  const Rows shrunk = scratch.activations(backend, residual.count, residual.width);
  backend.mix_rows({1, 1, shrink_, {}, nullptr, 0}, residual, shrunk, Write::Replace);
  backend.matmul(*found->second, Operand::plain(shrunk), features, Write::Add, phase);
}

BlockDraft::BlockDraft(Backend& backend, Weights& weights, const TensorMap& tensors, const DecoderShape& target,
                       Shared shared)
    : backend_(backend), shape_(*target.draft) {
  const int width = target.width, taps = shape_.mixing_taps;
  require(shape_.block_rows > 1 && shape_.block_rows <= kMostBlockRows && shape_.mask_token >= 0 &&
              shape_.mask_token < target.vocabulary && shape_.shortlist > 0 && shape_.shortlist <= target.vocabulary &&
              (taps == 0 || (shape_.mixing_group > 0 && width % shape_.mixing_group == 0)),
          "the draft's sizes do not fit together");
  const auto matrix = [&](const std::string& name, int rows, int columns) {
    return weights.matrix(tensors, "draft." + name, rows, columns);
  };
  const auto vector = [&](const std::string& name, int size) { return weights.vector(tensors, "draft." + name, size); };
  const auto half = [&](const std::string& name, int inner) {
    return Half{vector(name + "_norm", width), taps ? vector(name + "_taps", 2 * taps * width) : nullptr,
                taps ? matrix(name + "_changes", 2 * taps * width / shape_.mixing_group, width) : nullptr,
                matrix(name + "_out", width, inner)};
  };

  embedding_ = tensors.count("draft.embedding") ? matrix("embedding", target.vocabulary, width) : shared.embedding;
  output_ = tensors.count("draft.output") ? matrix("output", target.vocabulary, width) : shared.output;
  require(embedding_ && output_, "a draft needs the embedding and the output head");
  features_norm_ = vector("features_norm", width);
  output_norm_ = vector("output_norm", width);
  const float* frequencies = vector("frequencies", shape_.layers.at(0).rotary_size / 2);
  for (const AttentionShape& heads : shape_.layers) {
    backend.check(heads);
    const auto add_plane = [&](TensorType type) {
      const KvPlane plane{type, shared.page_bytes, row_bytes(type, heads.head_size)};
      shared.page_bytes += plane.token_bytes * heads.kv_heads * kPageTokens;
      return plane;
    };
    const std::string name = std::to_string(layers_.size()) + ".";
    const int queries = heads.mixed_width();
    layers_.push_back(
        {half(name + "mixer", queries),
         half(name + "ffn", shape_.hidden),
         {heads, nullptr, vector(name + "query_norm", heads.head_size), vector(name + "key_norm", heads.head_size),
          frequencies, shape_.epsilon, add_plane(target.key_type), add_plane(target.value_type)},
         matrix(name + "queries_in", queries, width),
         matrix(name + "keys_values_in", heads.projected_width() - queries, width),
         matrix(name + "ffn_in", 2 * shape_.hidden, width)});
  }
  if (shape_.rank == 0) return;
  gate_ = matrix("gate", shape_.rank, width);
  for (auto [name, table] : {std::pair{"draft.predecessors", &predecessors_}, {"draft.successors", &successors_}}) {
    *table = tensors.at(name).at(0);
    require(table->rows == target.vocabulary && table->columns == shape_.rank, "wrong shape: the draft's selector");
  }
}

void BlockDraft::store(const Batch& batch, Rows features, Scratch& scratch) const {
  const Operand normed = Operand::normed(features, features_norm_, shape_.features_epsilon);
  for (const Layer& layer : layers_) {
    AttentionLayer without_queries = layer.attention;
    without_queries.shape.heads = 0;
    const Rows projected = scratch.activations(backend_, features.count, layer.keys_values_in->rows());
    backend_.matmul(*layer.keys_values_in, normed, projected, Write::Replace, batch.phase);
    backend_.attention(without_queries, batch, projected, {});
  }
}

void BlockDraft::add_half(const Half& half, Rows residual, const std::function<Operand(const Operand&)>& middle) {
  const Operand normed = Operand::normed(residual, half.norm, shape_.epsilon);
  if (!half.changes) return backend_.matmul(*half.out, middle(normed), residual, Write::Add, Phase::Decode);
  const int taps = shape_.mixing_taps, side = half.changes->rows() / 2;
  const Rows changes = memory_.changes.floats(backend_, residual.count, 2 * side);
  const Rows input = memory_.input.activations(backend_, residual.count, residual.width);
  const Rows sums = memory_.sums.floats(backend_, residual.count, residual.width);
  backend_.matmul(*half.changes, normed, changes, Write::Replace, Phase::Decode);
  backend_.mix_rows({shape_.block_rows, taps, half.taps, columns_of(changes, 0, side), half.norm, shape_.epsilon},
                    residual, input, Write::Replace);
  backend_.matmul(*half.out, middle(Operand::plain(input)), sums, Write::Replace, Phase::Decode);
  backend_.mix_rows(
      {shape_.block_rows, taps, half.taps + taps * residual.width, columns_of(changes, side, side), nullptr, 0}, sums,
      residual, Write::Add);
}

void BlockDraft::run_layers(const Batch& batch, Rows residual) {
  const auto project = [&](const Matrix& matrix, const Operand& in, Rows out, int first_column) {
    backend_.matmul(matrix, in, columns_of(out, first_column, matrix.rows()), Write::Replace, Phase::Decode);
  };
  backend_.embed(*embedding_, batch, residual);
  for (const Layer& layer : layers_) {
    add_half(layer.mixer, residual, [&](const Operand& in) {
      const AttentionShape& heads = layer.attention.shape;
      const Rows projected = memory_.projected.activations(backend_, residual.count, heads.projected_width());
      const Rows mixed = memory_.mixed.activations(backend_, residual.count, heads.mixed_width());
      project(*layer.queries_in, in, projected, 0);
      project(*layer.keys_values_in, in, projected, heads.key_at(0));
      backend_.attention(layer.attention, batch, projected, mixed);
      return Operand::plain(mixed);
    });
    add_half(layer.ffn, residual, [&](const Operand& in) {
      const Rows gate_then_up = memory_.projected.activations(backend_, residual.count, layer.ffn_in->rows());
      project(*layer.ffn_in, in, gate_then_up, 0);
      return Operand::swiglu(gate_then_up);
    });
  }
}

std::vector<std::vector<int>> BlockDraft::guess(const std::vector<StageLead>& leads) {
  std::vector<std::vector<int>> guesses;
  const int count = static_cast<int>(leads.size()), most = kMostRows / shape_.block_rows;
  for (int first = 0; first < count; first += most) guess_some(&leads[first], std::min(most, count - first), guesses);
  return guesses;
}

// The block's own keys and values go past each sequence's end, where the next pass overwrites them.
void BlockDraft::guess_some(const StageLead* leads, int count, std::vector<std::vector<int>>& guesses) {
  BatchBuilder builder;
  std::vector<int> block(shape_.block_rows, shape_.mask_token);
  for (const StageLead* lead = leads; lead < leads + count; ++lead) {
    block[0] = lead->token;
    builder.add(block, lead->position, lead->pages, nullptr, lead->lags);
    builder.let_see_ahead();
  }
  const Batch batch = builder.upload(backend_, memory_.tables, Phase::Decode);
  const int rows = count * shape_.block_rows;
  std::vector<RatedToken> best(rows * shape_.shortlist);
  std::vector<float> gates(rows * shape_.rank);
  const Rows residual = memory_.residual.floats(backend_, rows, output_->columns());
  const Rows gate_rows = memory_.gates.floats(backend_, rows, shape_.rank);
  const ShortlistTask task{memory_.logits.floats(backend_, rows, output_->rows()), shape_.shortlist,
                           memory_.best.reserve<RatedToken>(backend_, best.size())};
  backend_.replay({reinterpret_cast<uintptr_t>(this), static_cast<uintptr_t>(count)}, [&] {
    run_layers(batch, residual);
    const Operand normed = Operand::normed(residual, output_norm_, shape_.epsilon);
    if (gate_) backend_.matmul(*gate_, normed, gate_rows, Write::Replace, Phase::Decode);
    backend_.matmul(*output_, normed, task.logits, Write::Replace, Phase::Decode);
    backend_.shortlist(task);
  });
  backend_.download(best.data(), task.best, sizeof(RatedToken) * best.size());
  backend_.download(gates.data(), gate_rows.data, sizeof(float) * gates.size());

  for (int lead = 0; lead < count; ++lead) {
    std::vector<int>& tokens = guesses.emplace_back();
    for (int row = lead * shape_.block_rows + 1; row < (lead + 1) * shape_.block_rows; ++row) {
      const int previous = tokens.empty() ? leads[lead].token : tokens.back();
      tokens.push_back(select(previous, &best[row * shape_.shortlist], gates.data() + row * shape_.rank));
    }
  }
}

int BlockDraft::select(int previous, const RatedToken* best, const float* gate) const {
  if (!gate_ || backend_.only_counts()) return best->token;
  std::vector<float> wanted(shape_.rank), offered(shape_.rank), scores;
  dequantize_row(predecessors_, previous, wanted.data());
  std::transform(wanted.begin(), wanted.end(), gate, wanted.begin(), std::multiplies{});
  for (const RatedToken* it = best; it < best + shape_.shortlist; ++it) {
    dequantize_row(successors_, it->token, offered.data());
    scores.push_back(std::transform_reduce(wanted.begin(), wanted.end(), offered.begin(), it->logit));
  }
  return best[std::max_element(scores.begin(), scores.end()) - scores.begin()].token;
}

}  // namespace pflash
