#include "model/batch.h"

namespace pflash {
namespace {

template <class T>
size_t append_bytes(std::vector<uint8_t>& bytes, const std::vector<T>& values) {
  const size_t offset = round_up<size_t>(bytes.size(), 16);
  const auto* first = reinterpret_cast<const uint8_t*>(values.data());
  bytes.resize(offset);
  bytes.insert(bytes.end(), first, first + values.size() * sizeof(T));
  return offset;
}

}  // namespace

void BatchBuilder::add(const std::vector<int>& tokens, int position, const std::vector<uint8_t*>& pages,
                       void* recurrent, const Lags& lags, const std::vector<Insert>& inserts) {
  const int span = static_cast<int>(spans_.size());
  spans_.push_back({static_cast<int>(rows_.size()), static_cast<int>(tokens.size()), position,
                    static_cast<int>(pages_.size()), static_cast<float*>(recurrent)});
  for (const int token : tokens) {
    const int lag = lag_at(lags, position);
    rows_.push_back({token, position++, span, 0, {lag, lag, lag}});
  }
  for (const Insert& insert : inserts) {
    insert.describe(&rows_[spans_[span].first_row], spans_[span].rows);
    spans_[span].sees_ahead |= insert.is_two_way;
  }
  pages_.insert(pages_.end(), pages.begin(), pages.end());
}

void BatchBuilder::let_see_ahead() {
  Span& span = spans_.back();
  span.sees_ahead = true;
  for (int row = 0; row < span.rows; ++row) rows_[span.first_row + row].ahead = span.rows - 1 - row;
}

// Pages come last, so that the three addresses stay the same from one decode step to the next.
Batch BatchBuilder::upload(Backend& backend, Scratch& memory, Phase phase) const {
  std::vector<uint8_t> bytes;
  const size_t spans_at = append_bytes(bytes, spans_), rows_at = append_bytes(bytes, rows_);
  const size_t pages_at = append_bytes(bytes, pages_);
  uint8_t* device = memory.reserve<uint8_t>(backend, bytes.size());
  backend.upload(device, bytes.data(), bytes.size());
  return {phase,
          spans_,
          {reinterpret_cast<Span*>(device + spans_at), reinterpret_cast<RowInfo*>(device + rows_at),
           reinterpret_cast<uint8_t**>(device + pages_at)}};
}

}  // namespace pflash
