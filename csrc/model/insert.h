// Rows of a sequence that are given as embeddings and not as tokens: an image, or one of its tiles.
#pragma once

#include <map>
#include <memory>
#include <vector>

#include "core/backend.h"

namespace pflash {

// F32 rows on a device.
class Embeddings {
 public:
  Embeddings(std::shared_ptr<Backend> backend, int count, int width)
      : backend_(std::move(backend)), rows_(memory_.floats(*backend_, count, width)) {}

  Backend& backend() const { return *backend_; }
  Rows rows() const { return rows_; }
  // Loses the contents. The memory only ever grows.
  void resize(int count) { rows_ = memory_.floats(*backend_, count, rows_.width); }

 private:
  std::shared_ptr<Backend> backend_;
  Scratch memory_;
  Rows rows_;
};

struct Insert {
  std::shared_ptr<Embeddings> embeddings;
  int first_row, rows;  // of the embeddings
  int position;         // in the sequence
  int placeholder;      // the token that stands for each row wherever one is needed
  int columns;          // if not 0, RoPE sees the rows as a grid of this width, all at one time
  bool is_two_way;      // each row sees all of the others, so they must share a feed

  int end() const { return position + rows; }
  void validate(int vocabulary, int width) const;
  // Fills in those of a feed's rows that it covers. Their lags must be those of the text before it.
  void describe(RowInfo* feed, int count) const;
};

// A grid takes fewer rotary positions than it has rows. From each key on, text lags behind its position by the value.
using Lags = std::map<int, int>;

int lag_at(const Lags& lags, int position);
// For a grid whose last row has been fed.
void add_lag(Lags& lags, const Insert& grid);

}  // namespace pflash
