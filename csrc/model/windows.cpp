#include "model/windows.h"

#include <algorithm>

namespace pflash {

static int end_page(const Span& span) { return ceil_div(span.position + span.rows, kPageTokens); }

uint8_t* Windows::ring_page(const Span& span, int page) const {
  return reinterpret_cast<uint8_t*>(span.recurrent) + page % ring_.pages() * ring_.page_bytes;
}

uint8_t* Windows::laid_out_page(size_t span, int page) const {
  return rows_of_pages_[span] + (page - ring_.first_page(batch_.spans[span].position)) * ring_.page_bytes;
}

void Windows::open(Backend& backend, RingShape ring, const Batch& batch, size_t page_count) {
  ring_ = ring, batch_ = batch;
  rows_of_pages_.clear();
  if (batch.longest_span() > kPageTokens) {
    // Wherever in a page a span starts, so that a dry run counts enough.
    const auto bytes_for = [&](const Span& span) {
      return (ring.pages() + ceil_div(span.rows, kPageTokens)) * ring.page_bytes;
    };
    size_t bytes = 0;
    for (const Span& span : batch.spans) bytes += bytes_for(span);
    uint8_t* next = pages_.reserve<uint8_t>(backend, bytes);
    for (const Span& span : batch.spans) rows_of_pages_.push_back(next), next += bytes_for(span);
  }

  std::vector<uint8_t*> table(page_count);
  for (size_t index = 0; index < batch.spans.size(); ++index) {
    const Span& span = batch.spans[index];
    for (int page = ring.first_page(span.position); page < end_page(span); ++page) {
      table[span.first_page + page] = are_in_place() ? ring_page(span, page) : laid_out_page(index, page);
    }
  }
  uint8_t** on_device = table_.reserve<uint8_t*>(backend, table.size());
  backend.upload(on_device, table.data(), table.size() * sizeof(uint8_t*));
  batch_.tables.pages = on_device;
}

void Windows::attend(Backend& backend, AttentionLayer layer, Rows projected, Rows out) const {
  if (are_in_place()) return backend.attention(layer, batch_, projected, out);
  const size_t ring_offset = layer.keys.offset;
  layer.keys.offset = 0, layer.values.offset -= ring_offset;
  const size_t spans = layer.shape.stores() ? batch_.spans.size() : 0;
  for (size_t index = 0; index < spans; ++index) {
    const Span& span = batch_.spans[index];
    for (int page = ring_.first_page(span.position); page * kPageTokens < span.position; ++page) {
      backend.copy(laid_out_page(index, page), ring_page(span, page) + ring_offset, ring_.page_bytes);
    }
  }
  backend.attention(layer, batch_, projected, out);
  for (size_t index = 0; index < spans; ++index) {
    const Span& span = batch_.spans[index];
    const int first = std::max(span.position / kPageTokens, ring_.first_page(span.position + span.rows));
    for (int page = first; page < end_page(span); ++page) {
      backend.copy(ring_page(span, page) + ring_offset, laid_out_page(index, page), ring_.page_bytes);
    }
  }
}

}  // namespace pflash
