// Matrix products for decode, which wait on memory. One core fetches faster from several distant streams than from one,
// so a task's rows are walked as kStreams runs side by side.
#pragma once

constexpr int kStreams = 4;
constexpr int kPrefetchBytes = 1024;

// `dot(rows, token, sums)` multiplies one row of each stream with a token.
template <class Dot>
PFLASH_INLINE void for_row_streams(const MatmulTask& task, Dot dot) {
  const int count = task.weights.rows, run = ceil_div(count, kStreams);
  const size_t bytes = row_bytes(task.weights.type, task.weights.columns);
  for (int row = 0; row < run; ++row) {
    const uint8_t* rows[kStreams];
    for (int s = 0; s < kStreams; ++s) rows[s] = task.weights.data + std::min(row + s * run, count - 1) * bytes;
    for (int token = 0; token < task.in.count; ++token) {
      float sums[kStreams];
      dot(task, rows, token, sums);
      for (int s = 0; s < kStreams && row + s * run < count; ++s) {
        float& out = task.out.row<float>(token)[row + s * run];
        const float sum = sums[s] * task.weights.scale;
        out = task.write == Write::Add ? out + sum : sum;
      }
    }
  }
}

template <class Format>
void float_dots(const MatmulTask& task, const uint8_t* const* rows, int token, float* out) {
  const float* in = task.in.row<float>(token);
  Eight sums[kStreams] = {};
  for (int column = 0; column < task.weights.columns; column += 8) {
    const Eight values = load_eight<format::F32>(reinterpret_cast<const uint8_t*>(in), column);
    PFLASH_UNROLL for (int s = 0; s < kStreams; ++s) {
      __builtin_prefetch(rows[s] + column * Format::kBytes / Format::kValues + kPrefetchBytes);
      sums[s] = add_products(sums[s], load_eight<Format>(rows[s], column), values);
    }
  }
  PFLASH_UNROLL for (int s = 0; s < kStreams; ++s) out[s] = lane_sum(sums[s]);
}

template <class Format>
PFLASH_INLINE void add_group_dot(const WeightGroup& group, const QuantGroup& in, Eight& sums, float& offsets) {
  const Eight dots = quad_dots<!Format::kShifted>(group.codes, load_bytes(in.codes));  // shifted codes start at zero
  const Eight scales = Format::kSplitScale ? splat_halves(group.first, group.second) : splat_eight(group.first);
  sums = add_products(sums, dots, scales * in.scale);
  if (Format::kSplitOffset) offsets += (group.offset - group.second_offset) * first_half_total(in);
  if (Format::kShifted) offsets += (Format::kSplitOffset ? group.second_offset : group.offset) * in.total;
}

template <class Format>
void integer_dots(const MatmulTask& task, const uint8_t* const* rows, int token, float* out) {
  const int blocks = task.weights.columns / Format::kValues;
  const QuantGroup* in = task.quantised + size_t{1} * token * blocks * Format::kGroups;
  Eight sums[kStreams] = {};
  float offsets[kStreams] = {};
  for (int block = 0; block < blocks; ++block, in += Format::kGroups) {
    PFLASH_UNROLL for (int s = 0; s < kStreams; ++s) {
      const uint8_t* bytes = rows[s] + block * Format::kBytes;
      PFLASH_UNROLL for (int at = 0; at < Format::kBytes; at += 64) __builtin_prefetch(bytes + at + kPrefetchBytes);
      if constexpr (Format::kCodebook) {  // unrolling these gains little, and takes long to compile
        PFLASH_ROLLED for (int i = 0; i < Format::kGroups; ++i)
            add_group_dot<Format>(unpack_group<Format>(bytes, i), in[i], sums[s], offsets[s]);
      } else {
        PFLASH_UNROLL for (int i = 0; i < Format::kGroups; ++i)
            add_group_dot<Format>(unpack_group<Format>(bytes, i), in[i], sums[s], offsets[s]);
      }
    }
  }
  PFLASH_UNROLL for (int s = 0; s < kStreams; ++s) out[s] = lane_sum(sums[s]) + offsets[s];
}

// What a block's scales and offsets are multiplied with, for each of its groups or half groups.
struct alignas(32) BlockInputs {
  float scales[16], totals[16];
};

// Scales and offsets are applied eight at a time, so that a group costs little more than its products. Q6_K's codes
// are taken without their shift of 32, which becomes an offset.
template <class Format>
struct TableDots {
  static constexpr bool kInHalves = Format::kSplitScale, kHasOffsets = kInHalves || Format::kShifted;
  BlockInputs* inputs;  // [token][block]

  PFLASH_INLINE explicit TableDots(const MatmulTask& task) {
    const int groups = task.in.count * (task.weights.columns / kGroup);
    inputs = static_cast<BlockInputs*>(thread_scratch(groups / 8 * sizeof(BlockInputs)));
    for (int index = 0; index < groups; ++index) {
      const QuantGroup& in = task.quantised[index];
      float *scales = inputs[index / 8].scales, *totals = inputs[index / 8].totals;
      const int at = index % 8 << kInHalves;
      scales[at] = scales[at + kInHalves] = in.scale;
      totals[at] = kInHalves ? -32 * first_half_total(in) : in.total;
      if (kInHalves) totals[at + 1] = -32 * in.total - totals[at];
    }
  }

  PFLASH_INLINE static Eight eight(const float* values, int at) {
    return load_eight<format::F32>(reinterpret_cast<const uint8_t*>(values), at);
  }

  PFLASH_INLINE static void add_block(const uint8_t* bytes, const QuantGroup* in, const BlockInputs& factors,
                                      Eight (&sums)[2]) {
    alignas(32) float table[16], scales[16];
    store_scale_table<Format>(bytes, table);
    PFLASH_UNROLL for (int at = 0; at <= 8 * kInHalves; at += 8) {
      const Eight scaled = add_products(splat_eight(-0.0f), eight(table, at), eight(factors.scales, at));
      std::memcpy(scales + at, &scaled, sizeof(scaled));
      if (kHasOffsets) sums[0] = add_products(sums[0], eight(table, kInHalves ? at : 8), eight(factors.totals, at));
    }
    asm("" : "+m"(scales));  // loads are cheaper than shuffles
    PFLASH_UNROLL for (int i = 0; i < 8; ++i) {
      const Bytes codes = subtract(unpack_group<Format>(bytes, i).codes, splat_bytes(kInHalves ? -32 : 0));
      const Eight scale = kInHalves ? splat_halves(scales[2 * i], scales[2 * i + 1]) : splat_eight(scales[i]);
      sums[i % 2] = add_products(sums[i % 2], quad_dots<!kHasOffsets>(codes, load_bytes(in[i].codes)), scale);
    }
  }

  PFLASH_INLINE void operator()(const MatmulTask& task, const uint8_t* const* rows, int token, float* out) const {
    const int blocks = task.weights.columns / Format::kValues;
    Eight sums[kStreams][2] = {};
    for (int block = 0; block < blocks; ++block) {
      const size_t index = size_t{1} * token * blocks + block;
      PFLASH_UNROLL for (int s = 0; s < kStreams; ++s) {
        const uint8_t* bytes = rows[s] + block * Format::kBytes;
        PFLASH_UNROLL for (int at = 0; at < Format::kBytes; at += 64) __builtin_prefetch(bytes + at + kPrefetchBytes);
        add_block(bytes, task.quantised + 8 * index, inputs[index], sums[s]);
      }
    }
    PFLASH_UNROLL for (int s = 0; s < kStreams; ++s) out[s] =
        lane_sum(add_products(sums[s][0], sums[s][1], splat_eight(1)));
  }
};

template <class Format>
void float_gemv(const MatmulTask& task) {
  for_row_streams(task, float_dots<Format>);
}

template <class Format>
void integer_gemv(const MatmulTask& task) {
  if constexpr (kHasScaleTable<Format>) {
    for_row_streams(task, TableDots<Format>(task));
  } else {
    for_row_streams(task, integer_dots<Format>);
  }
}
