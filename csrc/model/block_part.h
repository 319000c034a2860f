// A step of a block that multiplies rows by weights, and touches no sequence. So it can run wherever its weights lie.
#pragma once

#include "model/weights.h"

namespace pflash {

class BlockPart {
 public:
  explicit BlockPart(std::shared_ptr<Backend> backend) : backend_(std::move(backend)), weights_(backend_) {}
  virtual ~BlockPart() = default;

  // All the rows are on its own back end. `in` and `out` may be the same.
  virtual void apply(Rows in, Rows out, Phase phase, Scratch& scratch) const = 0;
  virtual Write write() const { return Write::Add; }
  // Of so many rows, how many meet each weight on average.
  virtual int rows_per_weight(int rows) const { return rows; }

  // Of a part on the host: says that `apply` comes soon, with rows much like these.
  virtual void expect(Rows /*in*/) const {}
  // Of a part on the host. It must not outlive this one.
  virtual std::unique_ptr<BlockPart> copy_on(std::shared_ptr<Backend> device) const = 0;

  const Weights& weights() const { return weights_; }

 protected:
  std::shared_ptr<Backend> backend_;
  Weights weights_;
};

}  // namespace pflash
