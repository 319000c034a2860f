#include "model/insert.h"

#include <algorithm>
#include <climits>

namespace pflash {

void Insert::validate(int vocabulary, int width) const {
  require(embeddings && embeddings->rows().width == width, "the embeddings are not as wide as the model");
  require(first_row >= 0 && rows > 0 && rows <= embeddings->rows().count - first_row,
          "an insert is outside its embeddings");
  require(position >= 0 && position <= INT_MAX - rows, "an insert is outside the sequence");
  require(columns == 0 || (columns > 0 && rows % columns == 0), "an insert does not fill its grid");
  require(placeholder >= 0 && placeholder < vocabulary, "a token id is outside the vocabulary");
}

void Insert::describe(RowInfo* feed, int count) const {
  for (RowInfo* row = feed; row < feed + count; ++row) {
    const int cell = row->position - position;
    if (cell < 0 || cell >= rows) continue;
    row->token = placeholder;
    if (is_two_way) row->ahead = rows - 1 - cell;
    if (columns == 0) continue;
    row->lags[0] += cell;
    row->lags[1] += cell - cell / columns;
    row->lags[2] += cell - cell % columns;
  }
}

int lag_at(const Lags& lags, int position) {
  const auto after = lags.upper_bound(position);
  return after == lags.begin() ? 0 : std::prev(after)->second;
}

void add_lag(Lags& lags, const Insert& grid) {
  const int lag = lag_at(lags, grid.position) + grid.rows - std::max(grid.columns, grid.rows / grid.columns);
  lags[grid.end()] = lag;
}

}  // namespace pflash
