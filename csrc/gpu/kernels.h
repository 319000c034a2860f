// Kernel launchers. Activations are F16, the residual and the logits F32. Each has its twin in cpu/kernels.h.
#pragma once

#include "core/backend.h"
#include "gpu/layouts.h"
#include "gpu/runtime.h"

namespace pflash::gpu {

constexpr size_t kLeastSharedBytes = 64 << 10;  // per block, on any card; some kernels are faster with more

// Rows of 8-bit codes.
struct QuantRows {
  int8_t* codes;   // [row][column]
  float2* groups;  // [row][group]: the scale, and the scale times the sum of the codes
};

// weights.cu
void split_planes(const uint8_t* file_rows, int first_row, int rows, const DeviceTensor& to, Stream stream);
void expand(const DeviceTensor& weights, int first_row, int rows, uint16_t* out, Stream stream);
void embed(const DeviceTensor& table, const RowInfo* rows, Rows out, Stream stream);

// stage.cu: applies the operand's step, and writes whichever outputs have memory. `interleaved` is laid out like
// `halves`, but each four groups take turns, pair of values by pair.
void stage(const Operand& in, Rows halves, Rows interleaved, QuantRows quantised, Phase phase, Stream stream);
void shift_rows(const RowShift& shift, BatchTables tables, Rows in, Rows out, Stream stream);

// row_steps.cu. Widths are multiples of 8. `row_weights`, unless null, are divided by what their rows were scaled by.
constexpr int kWidestNormedRow = 8192, kWidestGatedRow = 32768;
void add_normed(const NormedSum& sum, Rows in, Rows out, Stream stream);
void gate_by_gelu(Rows gates, Rows factors, Rows out, float* row_weights, Stream stream);
void undo_norm(Rows source, float epsilon, Rows product, Stream stream);
void cap_softly(float cap, Rows rows, Stream stream);

// gemv.cu
void gemv(const DeviceTensor& weights, Rows halves, QuantRows quantised, Rows out, Write write, Stream stream);

// cuda/quantised_product.cu: the same on the tensor cores, for quantised weights of a whole number of steps.
struct ProductCard {
  int multiprocessors, shared_bytes;
  bool has_warpgroups;

  bool wants_interleaved(int tokens) const { return has_warpgroups && tokens > kNarrowTokens; }
};
// The last launch's sums are still to be gathered.
[[nodiscard]] Pieces quantised_product(const DeviceTensor& weights, Rows in, Rows out, Write write, Phase phase,
                                       float* partials, const ProductCard& card, Stream stream);

// cuda/gather.cu. To be staged, the pieces are one set's, and all of the operand's rows. A norm needs clusters, and
// rows no wider than kWidestNormedRow.
void gather(const Pieces& pieces, Stream stream);
void gather_and_stage(const Pieces& pieces, const Operand& in, Rows halves, Stream stream);

// cuda/hopper_gemm.cu: out (+)= in x weights^T, or the SwiGLU of that if `out` is half as wide. Only F32 is added to.
// Every row starts on a multiple of 16 bytes.
constexpr int kHopperTileTokens = 384, kHopperTileRows = 256;  // of two multiprocessors
void gemm_on_hopper(Rows weights, Rows in, Rows out, Write write, int multiprocessors, Stream stream);

// gemm.cu: out (+)= in x weights^T, summed in F32. `weights` is F16 [out.width][in.width].
void gemm(const uint16_t* weights, Rows in, Rows out, Write write, Stream stream);

// integer_rows.cu, for a width of whole blocks. The weights' rows become those of `out` from `first_out` on.
void recode_operand(const Operand& in, IntegerRows out, Stream stream);
void recode_weights(const DeviceTensor& weights, int first_row, int rows, IntegerRows out, int first_out,
                    Stream stream);

// integer_product.cu
void integer_product(IntegerRows weights, IntegerRows in, Rows out, Write write, Stream stream);

// cuda/fp8_rows.cu
constexpr int kWidestFp8Row = 32768;
void round_operand(const Operand& in, Fp8Rows out, Stream stream);
void round_weights(const DeviceTensor& weights, int first_row, ScaleRule rule, Fp8Rows out, Stream stream);
void apply_scales(Rows sums, const float* weight_scales, const float* token_scales, Rows out, Write write,
                  Stream stream);

// heads.cu
void prepare_attention(const AttentionLayer& layer, BatchTables tables, Rows projected, Stream stream);
// Copies `part.kv_heads` heads of a sequence as F16, and returns the layer that reads them. `memory` starts with their
// page table.
AttentionLayer widen_pages(const AttentionLayer& layer, uint8_t* const* pages, int length, int first_head,
                           const AttentionShape& part, uint8_t* memory, Stream stream);
void store_heads(const HeadStore& store, Rows projected, Stream stream);

// attention.cu. Prefill reads F16 pages only.
constexpr int kMaxGroup = 64;  // query heads per KV head
// Those of one launch. A short span alone, such as a drafter's window, would leave most of a card idle.
struct SpanSet {
  static constexpr int kMost = 24;
  Span spans[kMost];
  Sight sights[kMost];
  int count = 0, longest = 0;

  void add(const Span& span, const Sight& sight) {
    spans[count] = span, sights[count++] = sight, longest = std::max(longest, span.rows);
  }
};
void attend_prefill(const AttentionLayer& layer, const SpanSet& set, uint8_t* const* pages, Rows projected, Rows out,
                    size_t shared_bytes, Stream stream);
void attend_decode(const AttentionLayer& layer, BatchTables tables, Rows projected, float* workspace, Rows out,
                   size_t shared_bytes, Stream stream);

// cuda/hopper_attention.cu
void attend_prefill_on_hopper(const AttentionLayer& layer, const SpanSet& set, uint8_t* const* pages, Rows projected,
                              Rows out, Stream stream);

// delta_convolution.cu
constexpr int kDeltaHead = 128, kDeltaTaps = 4;
void convolve(const DeltaLayer& layer, const Batch& batch, Rows projected, Rows convolved, Stream stream);
// For spans of one row. It gathers `pieces` into `projected` first, unless they have no partials.
void convolve_tokens(const DeltaLayer& layer, const Batch& batch, Rows projected, const Pieces& pieces, Rows convolved,
                     Stream stream);
void convolve_stack(const DeltaStack& stack, const Batch& batch, Rows projected, Rows convolved, Stream stream);

// delta_net.cu. A head's state is [value][key].
void delta_steps(const DeltaLayer& layer, const Batch& batch, Rows projected, Rows convolved, Rows out, Stream stream);
// `delta_steps` and `gate_delta_output` for spans of one row, on a card with clusters.
void gated_delta_step(const DeltaLayer& layer, const Batch& batch, Rows projected, Rows convolved, Rows out,
                      Stream stream);
void advance_states(const DeltaStack& stack, const Batch& batch, Rows projected, Rows convolved, Stream stream);
void gate_delta_output(const DeltaLayer& layer, Rows projected, Rows out, Stream stream);

// delta_scan.cu
void factor_chunks(const DeltaLayer& layer, const Span& span, Rows projected, Rows convolved, void* factors,
                   Stream stream);
void walk_chunks(const DeltaLayer& layer, const Span& span, Rows convolved, void* factors, Rows out,
                 size_t shared_bytes, Stream stream);

// cuda/hopper_scan.cu
void walk_chunks_on_hopper(const DeltaLayer& layer, const Span& span, Rows convolved, void* factors, Rows out,
                           Stream stream);

// encoding.cu. Widths are multiples of 8.
constexpr int kTowerHead = 72;  // the one head size that is no power of two
void layer_norm(const LayerNorm& norm, Rows residual, Rows normed, Stream stream);
void activate(Activation activation, const float* bias, Rows rows, Stream stream);
void attend_both_ways(const AttentionShape& shape, const Batch& batch, Rows projected, Rows out, Stream stream);
void pool_spans(Pooling pooling, const Span* spans, Rows in, Rows out, Stream stream);

// cuda/hopper_both_ways.cu
void attend_both_ways_on_hopper(const AttentionShape& shape, const Batch& batch, Rows projected, Rows out,
                                Stream stream);

// patches.cu. A head has a multiple of 8 values, and at most 128.
void cut_patches(const Pixels& pixels, Rows out, Stream stream);
void add_blend(const RowBlend& blend, Rows out, Stream stream);
void adjust(const Adjustment& how, Rows in, Rows out, Stream stream);
void turn_heads(const GridHeads& heads, const AttentionShape& shape, Rows projected, Stream stream);

// sampling.cu
void draw_tokens(const DrawTask& task, Stream stream);
void feed_tokens(const int* drawn, RowInfo* rows, int count, Stream stream);

// drafting.cu
void mix_rows(const RowMix& mix, Rows in, Rows out, Write write, Stream stream);
void shortlist(const ShortlistTask& task, Stream stream);

// probe.cu
void run_probe(const ProbeTask& task, Rows features, Stream stream);

// mass.cu
void add_attention_mass(const MassTask& task, float* workspace, Stream stream);

}  // namespace pflash::gpu
