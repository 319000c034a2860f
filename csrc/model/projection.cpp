#include "model/projection.h"

namespace pflash {

Projection::Projection(std::shared_ptr<Backend> backend, Spec spec, const TensorMap& tensors)
    : BlockPart(std::move(backend)), spec_(std::move(spec)) {
  const bool is_in = spec_.side == Side::In;
  norm_ = is_in ? weights_.vector(tensors, spec_.prefix + "mixer_norm", spec_.columns)
                : weights_.optional_vector(tensors, spec_.prefix + "mixer_out_norm", spec_.rows);
  if (norm_ && !is_in) backend_->check_normed_rows(spec_.rows, 0);
  matrix_ =
      weights_.matrix(tensors, spec_.prefix + (is_in ? "mixer_in" : "mixer_out"), spec_.rows, spec_.columns, spec_.fp8);
}

void Projection::apply(Rows in, Rows out, Phase phase, Scratch& scratch) const {
  if (spec_.side == Side::In)
    return backend_->matmul(*matrix_, Operand::normed(in, norm_, spec_.epsilon), out, Write::Replace, phase);
  if (!norm_) return backend_->matmul(*matrix_, Operand::plain(in), out, Write::Add, phase);
  const Rows sums = scratch.floats(*backend_, out.count, out.width);
  backend_->matmul(*matrix_, Operand::plain(in), sums, Write::Replace, phase);
  backend_->add_normed({norm_, spec_.epsilon, Write::Add}, sums, out);
}

}  // namespace pflash
