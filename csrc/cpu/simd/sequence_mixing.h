// Attention, over KV pages or both ways, and the delta rule.
#pragma once

constexpr int kKeyTile = 64;                  // divides a page, and starts at absolute multiples
constexpr int kItems = kLanes == 16 ? 8 : 4;  // of a tile of sums, for 32 or 16 registers
constexpr float kNoPeak = -1e30f;             // finite, for a row may see nothing of its first tile

PFLASH_INLINE const uint16_t* stored_halves(const AttendTask& task, const KvPlane& plane, int position) {
  return reinterpret_cast<const uint16_t*>(plane.at(task.pages, task.kv_head, position));
}

template <class Format>
void widen_groups(const uint8_t* in, int count, float* out) {
  for (int at = 0; at < count; at += kGroup, in += Format::kBytes) {
    const WeightGroup group = unpack_group<Format>(in, 0);
    int8_t codes[kGroup];
    std::memcpy(codes, &group.codes, kGroup);
    for (int i = 0; i < kGroup; ++i) out[at + i] = group.first * codes[i] + group.offset;
  }
}

inline void widen_tile(const AttendTask& task, const KvPlane& plane, int position, int count, float* out) {
  const uint16_t* halves = stored_halves(task, plane, position);
  const auto* in = reinterpret_cast<const uint8_t*>(halves);
  const int size = task.queries.width;
  if (plane.type == TensorType::F16) {
    for (int i = 0; i < count * size; i += kLanes) store(out + i, load_halves(halves + i));
  } else if (plane.type == TensorType::BF16) {
    for (int i = 0; i < count * size; ++i) {
      const uint32_t bits = uint32_t{halves[i]} << 16;
      std::memcpy(out + i, &bits, sizeof(bits));
    }
  } else if (plane.type == TensorType::Q8_0) {
    widen_groups<format::Q8_0>(in, count * size, out);
  } else {
    widen_groups<format::Q4_0>(in, count * size, out);
  }
  std::fill(out + count * size, out + round_up(count, kItems) * size, 0.0f);
}

// Online softmax for kPanel queries. Each lane owns a query, so no step needs a sum across lanes.
// Row r sees the keys from first_key(r) to last_key(r). fetch(plane, start, count, out) gives a tile as `widen_tile`
// does.
template <class Task, class FirstKey, class LastKey, class Fetch>
void attend_tile(const Task& task, int first_row, FirstKey first_key, LastKey last_key, Fetch fetch) {
  const int size = task.queries.width, rows = std::min(kPanel, task.queries.count - first_row);
  const int length = last_key(first_row + rows - 1) + 1;
  auto* queries =
      static_cast<Floats*>(thread_scratch(sizeof(float) * (kPanel * (2 * size + kKeyTile) + kKeyTile * size)));
  Floats *mixed = queries + 2 * size, *weights = mixed + 2 * size;  // [size][2], and [key][2]
  auto* widened = reinterpret_cast<float*>(weights + 2 * kKeyTile);

  const float scale = 1 / std::sqrt(static_cast<float>(size));
  Ints firsts[2], lasts[2];
  for (int lane = 0; lane < kPanel; ++lane) {
    const int row = std::min(lane, rows - 1);
    firsts[lane / kLanes][lane % kLanes] = first_key(first_row + row);
    lasts[lane / kLanes][lane % kLanes] = last_key(first_row + row);
  }
  const Tensor all{static_cast<const uint8_t*>(task.queries.data), TensorType::F32, task.queries.count,
                   task.queries.stride};
  pack_floats<format::F32>(all, first_row, size, reinterpret_cast<float*>(queries));
  for (int i = 0; i < 2 * size; ++i) queries[i] *= scale;
  std::memset(mixed, 0, 2 * size * sizeof(Floats));
  Floats peaks[2] = {splat(kNoPeak), splat(kNoPeak)}, totals[2] = {};

  for (int start = first_key(first_row) / kKeyTile * kKeyTile; start < length; start += kKeyTile) {
    const int count = std::min(kKeyTile, length - start);
    fetch(task.keys, start, count, widened);
    for (int key = 0; key < count; key += kItems) {
      const float* keys[kItems];
      Floats logits[kItems][2] = {};
      PFLASH_UNROLL for (int i = 0; i < kItems; ++i) keys[i] = widened + (key + i) * size;
      add_outer_products(queries, size, keys, 1, logits);
      PFLASH_UNROLL for (int i = 0; i < 2 * kItems; ++i) {
        const int at = start + key + i / 2;
        weights[2 * key + i] =
            ((firsts[i % 2] <= at) & (lasts[i % 2] >= at)) ? logits[i / 2][i % 2] : splat(kMinusInfinity);
      }
    }

    Floats shrink[2];
    for (int v = 0; v < 2; ++v) {
      Floats peak = peaks[v], sum = splat(0.0f);
      for (int key = 0; key < count; ++key) peak = larger(peak, weights[2 * key + v]);
      for (int key = 0; key < count; ++key) sum += weights[2 * key + v] = exponential(weights[2 * key + v] - peak);
      shrink[v] = exponential(peaks[v] - peak);
      totals[v] = multiply_add(totals[v], shrink[v], sum);
      peaks[v] = peak;
    }

    fetch(task.values, start, count, widened);
    for (int column = 0; column < size; column += kItems) {
      const float* columns[kItems];
      Floats sums[kItems][2];
      PFLASH_UNROLL for (int i = 0; i < kItems; ++i) columns[i] = widened + column + i;
      PFLASH_UNROLL for (int i = 0; i < 2 * kItems; ++i) sums[i / 2][i % 2] = mixed[2 * column + i] * shrink[i % 2];
      add_outer_products(weights, count, columns, size, sums);
      PFLASH_UNROLL for (int i = 0; i < 2 * kItems; ++i) mixed[2 * column + i] = sums[i / 2][i % 2];
    }
  }

  for (int i = 0; i < 2 * size; ++i) mixed[i] /= totals[i % 2];
  for (int row = 0; row < rows; row += 8) {
    for (int column = 0; column < size; column += 8) {
      Eight values[8];
      PFLASH_UNROLL for (int i = 0; i < 8; ++i) {
        values[i] = load_eight<format::F32>(reinterpret_cast<const uint8_t*>(mixed + 2 * (column + i)), row);
      }
      store_transposed(values, widened + column, size);
    }
    for (int i = 0; i < std::min(8, rows - row); ++i) {
      std::copy_n(widened + i * size, size, task.out.template row<float>(first_row + row + i));
    }
  }
}

inline void attend_pages(const AttendTask& task, int first_row) {
  attend_tile(
      task, first_row, [&](int row) { return task.sight.first_key(row); },
      [&](int row) { return task.sight.last_key(row); },
      [&](const KvPlane& plane, int start, int count, float* out) { widen_tile(task, plane, start, count, out); });
}

inline void attend_all_rows(const BothWaysTask& task, int first_row) {
  const auto fetch = [](Rows rows, int start, int count, float* out) {
    for (int row = 0; row < count; ++row) std::copy_n(rows.row<float>(start + row), rows.width, out + row * rows.width);
    std::fill(out + count * rows.width, out + round_up(count, kItems) * rows.width, 0.0f);
  };
  attend_tile(task, first_row, [](int) { return 0; }, [&](int) { return task.keys.count - 1; }, fetch);
}

constexpr int kRowKeys = 8;                     // divides a page
constexpr size_t kEarlyValueBytes = 256 << 10;  // they wait in the L2 cache

// Calls visit(key, count, read) for each run of the keys that a row sees, counted from the first of them; read(i) gives
// the run's values from i on.
template <class Visit>
PFLASH_INLINE void for_each_run(const AttendTask& task, const KvPlane& plane, int row, float* widened, Visit visit) {
  const int first = task.sight.first_key(row), end = task.sight.last_key(row) + 1;
  for (int start = first, count; start < end; start += count) {
    count = std::min(kRowKeys - start % kRowKeys, end - start);
    if (plane.type == TensorType::F16) {
      visit(start - first, count, [halves = stored_halves(task, plane, start)](int i) {
        __builtin_prefetch(halves + i + kPrefetchBytes);
        return load_halves(halves + i);
      });
    } else {
      widen_tile(task, plane, start, count, widened);
      visit(start - first, count, [widened](int i) { return load(widened + i); });
    }
  }
}

// A head is a whole number of so many vectors.
template <int Vectors>
void attend_row(const AttendTask& task, int row) {
  const int size = task.queries.width, length = task.sight.last_key(row) + 1 - task.sight.first_key(row);
  const float* query = task.queries.row<float>(row);
  auto* widened = static_cast<float*>(thread_scratch((kRowKeys * size + length) * sizeof(float)));
  float* weights = widened + kRowKeys * size;
  for_each_run(task, task.keys, row, widened, [&](int start, int count, auto read) {
    // The first values arrive meanwhile, since one core fetches faster from two streams than from one.
    if (start * task.values.token_bytes < kEarlyValueBytes) {
      const uint8_t* values = task.values.at(task.pages, task.kv_head, task.sight.first_key(row) + start);
      for (size_t at = 0; at < count * task.values.token_bytes; at += 64) __builtin_prefetch(values + at, 0, 2);
    }
    for (int key = 0; key < count; ++key) {
      Floats sum = splat(0.0f);
      for (int first = 0; first < size; first += Vectors * kLanes) {
        PFLASH_UNROLL for (int v = 0; v < Vectors; ++v) {
          sum = multiply_add(read(key * size + first + v * kLanes), load(query + first + v * kLanes), sum);
        }
      }
      weights[start + key] = total(sum);
    }
  });
  softmax_in_place(weights, length, 1 / std::sqrt(static_cast<float>(size)));

  float* out = task.out.row<float>(row);
  std::fill_n(out, size, 0.0f);
  for_each_run(task, task.values, row, widened, [&](int start, int count, auto read) {
    for (int first = 0; first < size; first += Vectors * kLanes) {
      Floats sums[Vectors];
      PFLASH_UNROLL for (int v = 0; v < Vectors; ++v) sums[v] = load(out + first + v * kLanes);
      for (int key = 0; key < count; ++key) {
        const Floats weight = splat(weights[start + key]);
        PFLASH_UNROLL for (int v = 0; v < Vectors; ++v) {
          sums[v] = multiply_add(read(key * size + first + v * kLanes), weight, sums[v]);
        }
      }
      PFLASH_UNROLL for (int v = 0; v < Vectors; ++v) store(out + first + v * kLanes, sums[v]);
    }
  });
}

constexpr int kScanVectors = 2;

// Columns of the state never meet, so one strip stays in the L1 cache for all tokens.
inline void scan_strip(const ScanTask& task, int column) {
  const int depth = task.keys.width, stride = task.values.width;
  auto* strip = static_cast<Floats*>(thread_scratch(depth * kScanVectors * sizeof(Floats)));
  const auto home = [&](int i) { return task.state + i / kScanVectors * stride + column + i % kScanVectors * kLanes; };
  for (int i = 0; i < depth * kScanVectors; ++i) strip[i] = load(home(i));

  for (int row = 0; row < task.keys.count; ++row) {
    const float *query = task.queries.row<float>(row), *key = task.keys.row<float>(row);
    const float decay = task.decays[row];
    Floats recalled[1][kScanVectors] = {}, corrections[kScanVectors], outs[kScanVectors] = {};
    add_outer_products(strip, depth, {key}, 1, recalled);
    PFLASH_UNROLL for (int v = 0; v < kScanVectors; ++v) {
      const Floats value = load(task.values.row<float>(row) + column + v * kLanes);
      corrections[v] = (value - recalled[0][v] * decay) * task.strengths[row];
    }
    for (int k = 0; k < depth; ++k) {
      PFLASH_UNROLL for (int v = 0; v < kScanVectors; ++v) {
        Floats& state = strip[k * kScanVectors + v];
        state = multiply_add(corrections[v], splat(key[k]), state * decay);
        outs[v] = multiply_add(state, splat(query[k]), outs[v]);
      }
    }
    PFLASH_UNROLL for (int v = 0; v < kScanVectors; ++v) store(task.out.row<float>(row) + column + v * kLanes, outs[v]);
  }
  for (int i = 0; i < depth * kScanVectors; ++i) store(home(i), strip[i]);
}
