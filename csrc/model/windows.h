// Attention for layers that see only a window of the latest tokens.
//
// Such a layer keeps its keys and values in a ring of pages, which is a part of the sequence's recurrent state. So it
// is copied, spilled and saved as that is. A ring has room for a page more than the window. A feed that fits there is
// written in place, and can be taken back. For a longer one, each layer in turn lays its pages out in a row.
#pragma once

#include <vector>

#include "core/backend.h"

namespace pflash {

struct RingShape {
  int window = 0;
  size_t page_bytes = 0;  // keys, then values, of one layer

  int pages() const { return ceil_div(window - 1, kPageTokens) + 1; }
  // Of the keys that a token at this position sees.
  int first_page(int position) const { return Sight{position, window}.first_key(0) / kPageTokens; }
};

// Belongs to one pass at a time.
class Windows {
 public:
  // `page_count` is the length of the batch's page table.
  void open(Backend& backend, RingShape ring, const Batch& batch, size_t page_count);
  // If not, the work depends on the positions, and cannot be replayed.
  bool are_in_place() const { return rows_of_pages_.empty(); }
  // A layer that borrows reads the keys and values of the last call that stored any.
  void attend(Backend& backend, AttentionLayer layer, Rows projected, Rows out) const;

 private:
  uint8_t* ring_page(const Span& span, int page) const;
  uint8_t* laid_out_page(size_t span, int page) const;

  RingShape ring_;
  Batch batch_{};                        // with the windows' page table
  std::vector<uint8_t*> rows_of_pages_;  // each span's, from its first page on
  Scratch table_, pages_;
};

}  // namespace pflash
