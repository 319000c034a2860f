// What a back end is told about the steps of a vision tower. Pointers are device pointers.
#pragma once

#include "core/layers.h"

namespace pflash {

// The order of an image's patches: tile by tile, square by square, and row by row within each of those.
struct PatchOrder {
  int rows, columns;  // of patches in a tile
  int merge;          // the side of a square, which becomes one token

  struct Place {
    int tile, row, column;
  };
  PFLASH_SHARED Place place(int patch) const {
    const int within = patch % (merge * merge), square = patch % (rows * columns) / (merge * merge);
    const int across = columns / merge;
    return {patch / (rows * columns), square / across * merge + within / merge,
            square % across * merge + within % merge};
  }
};

// A patch is [colour][line][pixel], and then zeros.
struct Pixels {
  const uint8_t* bytes;  // [tile][line][pixel][colour]
  PatchOrder order;
  int side;                  // of a patch
  const float* colour_maps;  // the factors of the three colours, then their offsets

  PFLASH_SHARED float value(PatchOrder::Place place, int column) const {
    const int colour = column / (side * side);
    if (colour >= 3) return 0;
    const size_t line = (place.tile * order.rows + place.row) * side + column / side % side;
    const size_t pixel = (line * order.columns + place.column) * side + column % side;
    return bytes[3 * pixel + colour] * colour_maps[colour] + colour_maps[3 + colour];
  }
};

// Each F32 row gains a weighted sum of a table's rows.
struct RowBlend {
  const float* table;
  int taps;
  const int* indices;  // [row][tap]
  const float* weights;

  PFLASH_SHARED float value(int row, int column, int width) const {
    float sum = 0;
    for (int tap = row * taps; tap < (row + 1) * taps; ++tap) {
      sum += weights[tap] * table[static_cast<size_t>(indices[tap]) * width + column];
    }
    return sum;
  }
};

struct Bounds {
  float low = -INFINITY, high = INFINITY;

  PFLASH_SHARED float of(float x) const { return x < low ? low : x > high ? high : x; }  // keeps NaN
};

// out = in x factors + offsets, within the bounds. Each of the three rows is F32 or activations.
struct Adjustment {
  Bounds bounds = {};
  Rows factors = {};               // may have no data, or a stride of 0
  const float* offsets = nullptr;  // [width] or null
};

// Norms projected heads, and turns the queries and keys by their patch's row and column.
struct GridHeads {
  const float* norms;  // [queries, keys, values][head size], or null
  float epsilon;
  PatchOrder order;
  const float* frequencies;  // [head size / 4]
  // Each half of a head is turned within itself, the first by the column. Otherwise the one half is turned against the
  // other, first by the row.
  bool by_halves;

  struct Pair {
    int first, second;
    float angle;
  };
  PFLASH_SHARED Pair pair(PatchOrder::Place place, int index, int head_size) const {
    const int quarter = head_size / 4, axis = index / quarter, first = by_halves ? index + axis * quarter : index;
    const int position = (axis == 0) == by_halves ? place.column : place.row;
    return {first, first + (by_halves ? quarter : 2 * quarter), position * frequencies[index % quarter]};
  }
};

}  // namespace pflash
