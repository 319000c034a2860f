// What a back end is told about a layer and a batch. Pointers are device pointers.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "core/tensor.h"

namespace pflash {

// Prefill is built for many rows. In decode a row's result never depends on the other rows of the batch.
enum class Phase { Prefill, Decode };

constexpr int kPageTokens = 256;

// One sequence's share of a batch.
struct Span {
  int first_row, rows;
  int position;               // of the first row
  int first_page;             // index into Batch::pages
  float* recurrent;           // every delta-net layer's state, and every window's keys and values
  bool sees_ahead = false;    // some row does
  bool is_tentative = false;  // in decode: it changes no state of a delta net, nor what it carries
};

struct RowInfo {
  int token, position, span;
  int ahead = 0;     // later rows of its span that it sees too, in prefill
  int lags[3] = {};  // of RoPE's time, row and column behind `position`. Pairs take the three in turn

  PFLASH_SHARED int rotary_position(int pair) const {
    return position - (pair % 3 == 0 ? lags[0] : pair % 3 == 1 ? lags[1] : lags[2]);
  }
};

// A recorded decode step is replayed with other contents, so its kernels must read these from the device.
struct BatchTables {
  const Span* spans;
  const RowInfo* rows;
  uint8_t* const* pages;
};

struct Batch {
  Phase phase;
  std::vector<Span> spans;  // host copy
  BatchTables tables;

  int longest_span() const {
    int rows = 0;
    for (const Span& span : spans) rows = std::max(rows, span.rows);
    return rows;
  }
};

// Where one layer's keys, or values, lie in every page: [kv head][kPageTokens][token_bytes]. The type is F16, BF16,
// Q8_0 or Q4_0. The order of a token's bytes is the back end's own.
struct KvPlane {
  TensorType type;
  size_t offset, token_bytes;

  PFLASH_SHARED uint8_t* at(uint8_t* const* pages, int head, int position) const {
    return pages[position / kPageTokens] + offset + (head * kPageTokens + position % kPageTokens) * token_bytes;
  }
};

// How a group of keys or values is rounded, given its extremes.
struct KvRounding {
  float scale, inverse;
  int highest;

  PFLASH_SHARED KvRounding(TensorType type, float least, float most) : highest(type == TensorType::Q8_0 ? 127 : 7) {
    const float extreme = -least > most ? least : most;
    scale = type == TensorType::Q8_0 ? fabsf(extreme) / 127 : extreme / -8;
    inverse = fabsf(scale) > 1e-30f ? 1 / scale : 0;
  }
  // Signed. A Q4_0 nibble is this plus 8.
  PFLASH_SHARED int code(float value) const { return static_cast<int>(fminf(rintf(value * inverse), highest)); }
};

// The keys that consecutive rows of a sequence see. Neither bound falls from one row to the next.
struct Sight {
  int position;                   // of the first row
  int window = 0;                 // 0 if there is none
  const RowInfo* rows = nullptr;  // only if some see ahead

  PFLASH_SHARED int first_key(int row) const {
    return window > 0 && position + row >= window ? position + row + 1 - window : 0;
  }
  PFLASH_SHARED int last_key(int row) const { return position + row + (rows ? rows[row].ahead : 0); }
  PFLASH_SHARED Sight from(int row) const { return {position + row, window, rows ? rows + row : nullptr}; }
};

// What a layer projects besides its queries. Without values, the keys before their norm serve as those too. With
// neither, it borrows both from an earlier layer.
enum class Projects { KeysAndValues, Keys, Neither };

// A projected row is [heads x (query, then its output gate if gated) | keys | values].
struct AttentionShape {
  int heads, kv_heads, head_size;
  int rotary_size;
  bool adjacent_pairs;  // RoPE turns (2i, 2i + 1), not (i, i + rotary_size / 2)
  bool gated;
  float rotary_gain = 1;  // on RoPE's sine and cosine
  int window = 0;         // if not 0, a token sees only so many of those up to itself
  Projects projects = Projects::KeysAndValues;
  bool norms_values = false;  // with no weights
  bool sees_ahead = false;    // where a row asks for it

  PFLASH_SHARED int group() const { return heads / kv_heads; }
  PFLASH_SHARED int query_at(int head) const { return head * head_size * (gated ? 2 : 1); }
  PFLASH_SHARED int key_at(int head) const { return query_at(heads) + head * head_size; }
  PFLASH_SHARED int value_at(int head) const { return key_at(projects == Projects::Keys ? head : kv_heads + head); }
  PFLASH_SHARED bool stores() const { return projects != Projects::Neither; }
  PFLASH_SHARED int projected_width() const { return stores() ? value_at(kv_heads) : query_at(heads); }
  PFLASH_SHARED int mixed_width() const { return heads * head_size; }

  Sight sight(const Span& span, const RowInfo* rows) const {
    return {span.position, window, sees_ahead && span.sees_ahead ? rows + span.first_row : nullptr};
  }
};

struct AttentionLayer {
  AttentionShape shape;
  const float* bias;                   // [projected_width] or null
  const float *query_norm, *key_norm;  // [head_size] or null
  const float* frequencies;            // [rotary_size / 2]
  float epsilon;
  KvPlane keys, values;

  bool has_halves() const { return keys.type == TensorType::F16 && values.type == TensorType::F16; }
};

// A projected row is [queries | keys | values | output gates | write strengths | decays]; the first three are
// convolved. Value head h reads key head h % key_heads.
struct DeltaShape {
  int key_heads, value_heads, key_size, value_size;
  int taps;  // of the convolution

  PFLASH_SHARED int query_at(int head) const { return head % key_heads * key_size; }
  PFLASH_SHARED int key_at(int head) const { return key_heads * key_size + query_at(head); }
  PFLASH_SHARED int value_at(int head) const { return 2 * key_heads * key_size + head * value_size; }
  PFLASH_SHARED int channels() const { return value_at(value_heads); }
  PFLASH_SHARED int gate_at(int head) const { return channels() + head * value_size; }
  PFLASH_SHARED int strength_at(int head) const { return gate_at(value_heads) + head; }
  PFLASH_SHARED int decay_at(int head) const { return strength_at(value_heads) + head; }
  PFLASH_SHARED int projected_width() const { return decay_at(value_heads); }
  PFLASH_SHARED int mixed_width() const { return value_heads * value_size; }

  // A layer's state is the last taps - 1 inputs of the convolution, then one matrix per value head.
  PFLASH_SHARED int matrix_at(int head) const { return (taps - 1) * channels() + head * key_size * value_size; }
  PFLASH_SHARED int state_floats() const { return matrix_at(value_heads); }
};

constexpr float kUnitNormEpsilon = 1e-6f;  // the delta net's L2 norm of queries and keys

struct DeltaLayer {
  DeltaShape shape;
  const float* convolution;              // [taps][channels]
  const float *decay_rate, *decay_bias;  // [value_heads]; the rate is negative
  const float* norm;                     // [value_size]
  float epsilon;
  size_t state_offset;  // into Span::recurrent
};

// Delta nets of one shape. Their projections lie side by side in each row, `Rows::width` apart.
struct DeltaStack {
  std::vector<DeltaLayer> layers;
  const DeltaLayer* on_device;  // the same
};

// Norms each F32 row and moves it down by one. A span's first row gets what the span carries, at the start of
// Span::recurrent, and its last row is carried in turn.
struct RowShift {
  const float* norm;
  float epsilon;
};

// RoPE by each row's position. A size of 0 means none.
struct Rotary {
  const RowInfo* rows;
  const float* frequencies;
  int size;
  bool adjacent_pairs;
  float gain = 1;
};

// Columns of a scoring projection, and where they are kept as F32 vectors.
struct HeadStore {
  int first_column, heads, head_size;
  const float* bias;  // indexed by column, or null
  const float* norm;  // [head_size] or null
  float epsilon;
  const int* slots;  // per row; a negative slot drops the row
  float* vectors;    // [heads][capacity][head_size]
  int capacity;
  Rotary rotary = {};
};

// mass[j] += weight * sum over queries of softmax over the visible keys, at key j.
struct MassTask {
  const float *queries, *keys;  // [count][head_size]
  int query_count, key_count, head_size;
  const uint8_t* visible;  // [key_count]
  float weight;
  float* mass;
  int last_key = 1 << 30;  // query q sees no key past last_key + q
  bool peaks = false;      // in place of the sum: mass[q][j] = max(mass[q][j], softmax), and no weight
};

// Keeps NaN, which has to reach the caller's check of the result.
PFLASH_SHARED float larger(float a, float b) { return a > b || a != a ? a : b; }

constexpr int kMaxProbeOutputs = 3;

// Layer norm, a hidden layer, GELU and a few outputs, all in F32.
struct ProbeNetwork {
  int hidden, outputs;
  float epsilon;
  bool exact_gelu;                           // by erf, not by tanh
  const float *norm_weight, *norm_bias;      // [width]
  const float *hidden_weight, *hidden_bias;  // [width][hidden], [hidden]
  const float *output_weight, *output_bias;  // [outputs][hidden], [outputs]

  PFLASH_SHARED float gelu(float x) const {
    return 0.5f * x * (1 + (exact_gelu ? erff(x * 0.70710678f) : tanhf(0.79788456f * (x + 0.044715f * x * x * x))));
  }
};

struct ProbeTask {
  ProbeNetwork network;
  const int* slots;  // per row; a negative slot drops the row
  float* values;     // [outputs][capacity]
  int capacity;
};

}  // namespace pflash
