#include "model/pass.h"

#include <algorithm>
#include <climits>
#include <set>
#include <utility>

#include "model/batch.h"

namespace pflash {

constexpr int kFewLogitRows = 8;    // up to here the decode kernel beats expanding the output matrix
constexpr int kFewUnreadRows = 16;  // with more, a pass reads prompts, and its shape is too rare to record
constexpr int kFinished = INT_MAX;

Pass::Pass(std::shared_ptr<Decoder> decoder, std::vector<Feed> feeds, Phase phase, const Pass* leader)
    : decoder_(std::move(decoder)), feeds_(std::move(feeds)), phase_(phase) {
  for (Feed& feed : feeds_) take_inserts(feed);
  validate(leader);
  if (leader) leaders_block_ = leader->next_block_;
  for (const Feed& feed : feeds_) {
    prepare(feed, positions_.emplace_back(feed.sequence->length_ + feed.sequence->tokens_in_passes_));
    rows_ += static_cast<int>(feed.tokens.size());
    logit_rows_ += feed.logit_rows;
  }
  enter(0);
  for (const Feed& feed : feeds_) feed.sequence->tokens_in_passes_ += static_cast<int>(feed.tokens.size());
}

void Pass::take_inserts(Feed& feed) const {
  require(feed.sequence != nullptr, "a feed has no sequence");
  const int begin = feed.sequence->length_ + feed.sequence->tokens_in_passes_;
  const int end = begin + static_cast<int>(feed.tokens.size());
  int reached = 0;
  for (const Insert& insert : std::exchange(feed.inserts, {})) {
    insert.validate(decoder_->shape_.vocabulary, decoder_->shape_.width);
    require(std::exchange(reached, insert.end()) <= insert.position, "inserts overlap, or are out of order");
    const int first = std::max(begin, insert.position), last = std::min(end, insert.end());
    if (first >= last) continue;
    require(phase_ == Phase::Prefill, "embeddings can only be prefilled");
    require(!insert.is_two_way || last - first == insert.rows, "rows that see each other must share a feed");
    std::fill_n(feed.tokens.begin() + (first - begin), last - first, insert.placeholder);
    feed.inserts.push_back(insert);
  }
}

void Pass::place_inserts() {
  Backend& backend = *stage().backend();
  for (size_t index = 0; index < feeds_.size(); ++index) {
    const Span& span = batch_.spans[index];
    for (const Insert& insert : feeds_[index].inserts) {
      const int first = std::max(span.position, insert.position);
      Rows from = insert.embeddings->rows(), to = residual_;
      from.data = from.row<float>(insert.first_row + first - insert.position);
      to.data = to.row<float>(span.first_row + first - span.position);
      from.count = to.count = std::min(span.position + span.rows, insert.end()) - first;
      if (&insert.embeddings->backend() == &backend) {
        backend.copy(to.data, from.data, sizeof(float) * from.count * from.width);
      } else {
        decoder_->hand_over(insert.embeddings->backend(), from, backend, to);
      }
    }
  }
}

void Pass::validate(const Pass* leader) const {
  decoder_->require_loaded();
  require(!feeds_.empty(), "a pass needs at least one sequence");
  std::set<const Sequence*> seen;
  for (const Feed& feed : feeds_) {
    require(feed.sequence->page_pool_ == decoder_->page_pool_, "the sequence is another model's");
    require(seen.insert(feed.sequence.get()).second, "a sequence appears twice in one pass");
    require(!feed.tokens.empty(), "every sequence of a pass needs at least one token");
    require(feed.logit_rows >= 0 && feed.logit_rows <= static_cast<int>(feed.tokens.size()),
            "logits were asked for more rows than there are tokens");
    require(!feed.tentative || (phase_ == Phase::Decode && feed.tokens.size() <= kPageTokens),
            "only decoded tokens can be tentative, and at most a page of them");
    require(feed.logit_rows == 0 || decoder_->stages_.back()->has_output(),
            "the model was loaded without its output head");
    for (const int token : feed.tokens) {
      require(token >= 0 && token < decoder_->shape_.vocabulary, "a token id is outside the vocabulary");
    }
    if (!leader) feed.sequence->require_settled();
  }
  if (!leader) return;
  require(!decoder_->shape_.is_indivisible(), "this model takes a sequence's passes one at a time");
  const Sequence& sequence = *feeds_[0].sequence;
  require(phase_ == Phase::Prefill && feeds_.size() == 1 && leader->feeds_.size() == 1 &&
              leader->feeds_[0].sequence.get() == &sequence &&
              leader->positions_[0] + leader->rows_ == sequence.length_ + sequence.tokens_in_passes_,
          "a prefill can only follow the last pass of its one sequence");
}

void Pass::prepare(const Feed& feed, int position) {
  Sequence& sequence = *feed.sequence;
  const int count = static_cast<int>(feed.tokens.size());
  sequence.make_room(position, count);
  // A pass that failed to start may have left some.
  sequence.lags_.erase(sequence.lags_.upper_bound(position), sequence.lags_.end());
  for (const Insert& insert : feed.inserts) {
    if (insert.columns > 0 && insert.end() <= position + count) add_lag(sequence.lags_, insert);
  }
}

void Pass::enter(int index) {
  Stage& next = *decoder_->stages_[index];
  Backend& backend = *next.backend();
  auto memory = next.lend_memory(phase_, rows_);
  const Rows residual = memory->residual.floats(backend, rows_, decoder_->shape_.width);
  const Rows features = memory->features.floats(backend, decoder_->shape_.draft ? rows_ : 0, residual.width);
  BatchBuilder builder;
  bool is_tentative = false;
  size_t pages = 0;
  for (size_t feed = 0; feed < feeds_.size(); ++feed) {
    const Sequence& sequence = *feeds_[feed].sequence;
    builder.add(feeds_[feed].tokens, positions_[feed], sequence.pages_on(index),
                sequence.state_ ? sequence.state_[index] : nullptr, sequence.lags_, feeds_[feed].inserts);
    pages += sequence.pages_.size();
    if (feeds_[feed].tentative) builder.mark_tentative(), is_tentative = true;
  }
  Batch batch = builder.upload(backend, memory->tables, phase_);
  if (next.ring().window) memory->windows.open(backend, next.ring(), batch, pages);
  if (is_tentative) {
    traces_.push_back({memory, memory->kept_rows.reserve<uint8_t>(backend, rows_ * next.kept_row_bytes()), residual});
  }
  if (index > 0) decoder_->hand_over(*stage().backend(), residual_, backend, residual);
  if (index > 0 && features.count) decoder_->hand_over(*stage().backend(), features_, backend, features);
  stage_ = index, memory_ = std::move(memory), batch_ = std::move(batch), residual_ = residual, features_ = features;
}

void Pass::take_tokens(const Drawing& drawing) {
  require(*next_block_ < 0 && decoder_->stages_.size() == 1 && drawing.backend == stage().backend() &&
              drawing.count == rows_,
          "a pass can only start from a token for each row, drawn on its one device");
  drawing.backend->feed_tokens(drawing.on_device, const_cast<RowInfo*>(batch_.tables.rows), rows_);
}

Rows Pass::run_until(int block) {
  require(memory_ != nullptr, "the pass has finished");
  decoder_->require_loaded();
  int& next = *next_block_;
  require(block >= std::max(next + is_mixed_, 0) && block <= decoder_->block_count(),
          "the block is behind the pass, or past the model");
  for (; next < block; ++next) {
    if (next < 0) {
      stage().embed(batch_, residual_);
      place_inserts();
    } else if (logit_rows_ > 0 || is_mixed_ || !decoder_->shape_.layers[next].borrows()) {
      if (!is_mixed_) run_through_mixer(next);
      stage().run_ffn(next, batch_, residual_, *memory_);
      is_mixed_ = false;
    }
    stage().tap(next + 1, residual_, features_, phase_);
  }
  return residual_;
}

void Pass::run_through_mixer(int block) {
  require(block < decoder_->block_count(), "the block is past the model");
  require(!leaders_block_ || block < *leaders_block_, "a pass cannot overtake its leader");
  run_until(block);
  if (block == stage().end_block()) enter(stage_ + 1);
  const auto work = [&] {
    stage().run_mixer(block, batch_, residual_, *memory_, traces_.empty() ? nullptr : traces_.back().kept_rows);
  };
  const bool is_replayed_alone = is_replayed_ && stage().waits_for_host() && stage().can_replay_mixer(block);
  is_replayed_alone ? replay(block, work) : work();
  is_mixed_ = true;
}

// Nothing reads its output, so only its keys and values, or its state, are worked out.
void Pass::store_last_block() {
  const int last = decoder_->block_count() - 1;
  if (*next_block_ + is_mixed_ > last) return;
  run_until(last);
  if (!decoder_->shape_.layers[last].borrows()) stage().store_mixer(last, batch_, residual_, *memory_);
}

std::vector<std::pair<int, int>> Pass::logit_runs() const {
  std::vector<std::pair<int, int>> runs;
  int end = 0;
  for (const Feed& feed : feeds_) {
    end += static_cast<int>(feed.tokens.size());
    const int first = end - feed.logit_rows;
    if (!runs.empty() && runs.back().first + runs.back().second == first) {
      runs.back().second += feed.logit_rows;
    } else if (feed.logit_rows > 0) {
      runs.emplace_back(first, feed.logit_rows);
    }
  }
  return runs;
}

void Pass::compute_logits(Rows last_rows, Rows logits) {
  if (const auto runs = logit_runs(); runs.size() == 1) {
    last_rows.data = residual_.row<float>(runs[0].first);
  } else {
    int filled = 0;
    for (const auto& [first, count] : runs) {
      stage().backend()->copy(last_rows.row<float>(filled), residual_.row<float>(first),
                              sizeof(float) * count * residual_.width);
      filled += count;
    }
  }
  stage().compute_logits(last_rows, logits, logit_rows_ <= kFewLogitRows ? Phase::Decode : phase_);
}

// `work` is all that the present stage does, or if that waits for the host, the mixer of the block.
void Pass::replay(int block, const std::function<void()>& work) {
  if (!memory_->windows.are_in_place()) return work();
  // How the rows are shared out among the feeds is read on the device.
  std::vector<uintptr_t> key{reinterpret_cast<uintptr_t>(memory_.get()), traces_.empty(), feeds_.size()};
  key.push_back(block), key.push_back(rows_), key.push_back(batch_.longest_span());
  for (const auto& [first, count] : logit_runs()) key.push_back(first), key.push_back(count);
  stage().backend()->replay(key, work);
}

DeviceLogits Pass::finish() {
  require(memory_ != nullptr, "the pass has finished");
  require(!leaders_block_ || *leaders_block_ == kFinished, "a pass cannot overtake its leader");
  decoder_->require_loaded();
  const bool is_step = rows_ - logit_rows_ < kFewUnreadRows;
  is_replayed_ = phase_ == Phase::Decode && is_step && *next_block_ < 0;
  const auto run = [&](const std::function<void()>& work) {
    is_replayed_ && !stage().waits_for_host() ? replay(0, work) : work();
  };
  while (stage().end_block() < decoder_->block_count()) {
    if (*next_block_ < stage().end_block()) run([&] { run_until(stage().end_block()); });
    *next_block_ = stage().end_block();
    enter(stage_ + 1);
  }

  const Rows last_rows = memory_->last_rows.floats(*stage().backend(), logit_rows_, residual_.width);
  DeviceLogits logits(stage().backend(), {memory_, &memory_->logits}, logit_rows_, decoder_->shape_.vocabulary);
  run([&] {
    if (logit_rows_ == 0 && phase_ == Phase::Prefill && !stage().predicts()) return store_last_block();
    run_until(decoder_->block_count());
    if (logit_rows_ > 0) compute_logits(last_rows, logits.rows());
    if (stage().predicts()) stage().follow_trunk(batch_, residual_, features_);
  });

  for (const Feed& feed : feeds_) {
    if (!feed.tentative) feed.sequence->length_ += static_cast<int>(feed.tokens.size());
    feed.sequence->tokens_in_passes_ -= static_cast<int>(feed.tokens.size());
  }
  *next_block_ = kFinished;
  memory_.reset();
  return logits;
}

void Pass::keep(const std::map<int, int>& counts) {
  require(*next_block_ == kFinished, "the pass has not finished");
  decoder_->require_loaded();
  for (const auto& [index, count] : counts) {
    require(index >= 0 && index < static_cast<int>(feeds_.size()) && feeds_[index].tentative,
            "that feed is not tentative");
    Sequence& sequence = *feeds_[index].sequence;
    sequence.require_settled();
    const int kept = sequence.length_ - positions_[index];
    require(0 <= kept && kept < count && count <= batch_.spans[index].rows,
            "only more of a tentative feed can be kept");
    sequence.make_room(sequence.length_, count - kept);
  }
  for (size_t stage = 0; stage < traces_.size() && !counts.empty() && decoder_->recurrent_bytes(); ++stage) {
    std::vector<Span> spans;
    for (const auto& [index, count] : counts) {
      const Sequence& sequence = *feeds_[index].sequence;
      const int kept = sequence.length_ - positions_[index];
      spans.push_back({batch_.spans[index].first_row + kept, count - kept, sequence.length_, 0,
                       reinterpret_cast<float*>(sequence.state_[stage])});
    }
    decoder_->stages_[stage]->advance(spans, traces_[stage].kept_rows, traces_[stage].residual);
  }
  for (const auto& [index, count] : counts) feeds_[index].sequence->length_ = positions_[index] + count;
}

}  // namespace pflash
