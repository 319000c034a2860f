#include "model/pass.h"

#include <algorithm>
#include <set>

namespace pflash {
namespace {

constexpr int kFewLogitRows = 8;  // up to here the decode kernel beats expanding the output matrix

template <class T>
size_t append_bytes(std::vector<uint8_t>& bytes, const std::vector<T>& values) {
  const size_t offset = round_up<size_t>(bytes.size(), 16);
  const auto* first = reinterpret_cast<const uint8_t*>(values.data());
  bytes.resize(offset);
  bytes.insert(bytes.end(), first, first + values.size() * sizeof(T));
  return offset;
}

}  // namespace

Pass::Pass(std::shared_ptr<Decoder> decoder, std::vector<Feed> feeds, Phase phase)
    : decoder_(std::move(decoder)), feeds_(std::move(feeds)) {
  validate();
  auto& all_memory = decoder_->pass_memory_;
  const auto idle = std::find_if(all_memory.begin(), all_memory.end(), [](auto& m) { return m.use_count() == 1; });
  memory_ = idle != all_memory.end() ? *idle : all_memory.emplace_back(std::make_shared<Decoder::PassMemory>());

  int rows = 0;
  for (const Feed& feed : feeds_) {
    feed.sequence->prepare(static_cast<int>(feed.tokens.size()));
    rows += static_cast<int>(feed.tokens.size());
    logit_rows_ += feed.logit_rows;
  }
  batch_.phase = phase;
  residual_ = memory_->residual.floats(*decoder_->backend_, rows, decoder_->shape_.width);
  upload_tables();
  for (const Feed& feed : feeds_) feed.sequence->in_pass_ = true;
}

void Pass::validate() const {
  require(!feeds_.empty(), "a pass needs at least one sequence");
  std::set<const Sequence*> seen;
  for (const Feed& feed : feeds_) {
    require(feed.sequence && feed.sequence->page_pool_ == decoder_->page_pool_, "the sequence is another model's");
    require(seen.insert(feed.sequence.get()).second, "a sequence appears twice in one pass");
    require(!feed.tokens.empty(), "every sequence of a pass needs at least one token");
    require(feed.logit_rows >= 0 && feed.logit_rows <= static_cast<int>(feed.tokens.size()),
            "logits were asked for more rows than there are tokens");
    require(feed.logit_rows == 0 || decoder_->output_, "the model was loaded without its output head");
    for (const int token : feed.tokens) {
      require(token >= 0 && token < decoder_->shape_.vocabulary, "a token id is outside the vocabulary");
    }
  }
}

void Pass::upload_tables() {
  std::vector<RowInfo> rows;
  std::vector<uint8_t*> pages;
  for (const Feed& feed : feeds_) {
    const Sequence& sequence = *feed.sequence;
    const int span = static_cast<int>(batch_.spans.size());
    batch_.spans.push_back({static_cast<int>(rows.size()), static_cast<int>(feed.tokens.size()), sequence.length_,
                            static_cast<int>(pages.size()), reinterpret_cast<float*>(sequence.state_.get())});
    int position = sequence.length_;
    for (const int token : feed.tokens) rows.push_back({token, position++, span});
    for (const auto& page : sequence.pages_) pages.push_back(page.get());
  }

  // Pages come last, so that the three addresses stay the same from one decode step to the next.
  std::vector<uint8_t> bytes;
  const size_t spans_at = append_bytes(bytes, batch_.spans);
  const size_t rows_at = append_bytes(bytes, rows);
  const size_t pages_at = append_bytes(bytes, pages);
  Backend& backend = *decoder_->backend_;
  uint8_t* device = memory_->tables.reserve<uint8_t>(backend, bytes.size());
  backend.upload(device, bytes.data(), bytes.size());
  batch_.tables = {reinterpret_cast<Span*>(device + spans_at), reinterpret_cast<RowInfo*>(device + rows_at),
                   reinterpret_cast<uint8_t**>(device + pages_at)};
}

Rows Pass::run_until(int block) {
  require(memory_ != nullptr, "the pass has finished");
  require(block >= std::max(next_block_, 0) && block <= decoder_->block_count(),
          "the block is behind the pass, or past the model");
  for (; next_block_ < block; ++next_block_) {
    if (next_block_ < 0) {
      decoder_->backend_->embed(*decoder_->embedding_, batch_, residual_);
    } else {
      decoder_->run_block(decoder_->blocks_[next_block_], batch_, residual_);
    }
  }
  return residual_;
}

void Pass::compute_logits(Rows last_rows, Rows logits) {
  Backend& backend = *decoder_->backend_;
  int filled = 0;
  for (size_t index = 0; index < feeds_.size(); ++index) {
    const Span& span = batch_.spans[index];
    const int count = feeds_[index].logit_rows;
    backend.copy(last_rows.row<float>(filled), residual_.row<float>(span.first_row + span.rows - count),
                 sizeof(float) * count * residual_.width);
    filled += count;
  }
  backend.matmul(*decoder_->output_, Operand::normed(last_rows, decoder_->output_norm_, decoder_->shape_.epsilon),
                 logits, Write::Replace, logit_rows_ <= kFewLogitRows ? Phase::Decode : batch_.phase);
}

void Pass::finish(float* host_logits) {
  require(memory_ != nullptr, "the pass has finished");
  Backend& backend = *decoder_->backend_;
  const Rows last_rows = memory_->last_rows.floats(backend, logit_rows_, residual_.width);
  const Rows logits = memory_->logits.floats(backend, logit_rows_, decoder_->shape_.vocabulary);
  const auto work = [&] {
    run_until(decoder_->block_count());
    if (logit_rows_ > 0) compute_logits(last_rows, logits);
  };

  if (batch_.phase == Phase::Decode && next_block_ < 0) {
    std::vector<uintptr_t> key{reinterpret_cast<uintptr_t>(memory_.get())};
    for (const Feed& feed : feeds_) key.insert(key.end(), {feed.tokens.size(), static_cast<size_t>(feed.logit_rows)});
    backend.replay(key, work);
  } else {
    work();
  }
  backend.download(host_logits, logits.data, sizeof(float) * logits.count * logits.width);

  for (const Feed& feed : feeds_) {
    feed.sequence->length_ += static_cast<int>(feed.tokens.size());
    feed.sequence->in_pass_ = false;
  }
  memory_.reset();
}

}  // namespace pflash
