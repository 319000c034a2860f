// Runs parts of blocks that live on the host for rows that live on a device. A few rows go to the weights, and the
// weights come to many rows. Which way a row goes depends on its own pass alone; in decode it is the first.
#pragma once

#include "model/block_part.h"

namespace pflash {

class Shuttle {
 public:
  using Parts = std::vector<const BlockPart*>;

  explicit Shuttle(std::shared_ptr<Backend> device) : device_(std::move(device)) {}

  // Lets the device read the part's weights in place. They must outlive the shuttle.
  void pin(const BlockPart& hosted);
  // `next` are hosted parts that the pass meets soon after this one, in their order.
  void apply(const BlockPart& hosted, const Parts& next, Rows in, Rows out, Phase phase, Scratch& on_device);
  void release_scratch() { sent_ahead_.clear(); }

 private:
  // Some of a device's rows, as F32 on the host.
  class Mirror {
   public:
    Rows shaped_like(Backend& device, Rows rows);
    void download(Backend& device, Rows from);
    void upload(Backend& device, Rows to);

   private:
    Buffer pinned_;
    size_t bytes_ = 0;
    Rows floats_{}, raw_{};  // the same, unless the device's rows are F16
  };

  void apply_on_host(const BlockPart& hosted, const Parts& next, Rows in, Rows out, Phase phase);

  std::shared_ptr<Backend> device_;
  std::vector<Buffer> pins_;
  std::map<const BlockPart*, std::unique_ptr<BlockPart>> sent_ahead_;
  const BlockPart* expected_ = nullptr;  // after the last that ran on the host
  Mirror in_, out_;
  Scratch hidden_;  // on the host
};

}  // namespace pflash
