// Which delta net and which span a block works on.
#pragma once

#include "gpu/kernels.h"
#include "gpu/lanes.cuh"

namespace pflash::gpu {

// The grid's last dimension has the spans of one net, or those of each net of a stack in turn.
struct OneNet {
  static constexpr bool kHasOutput = true;
  DeltaLayer net;
  const Span* spans;

  __device__ DeltaLayer layer() const { return net; }
  __device__ Span span() const { return spans[blockIdx.z]; }
  __device__ Rows share(Rows rows) const { return rows; }
};

struct EachNet {
  static constexpr bool kHasOutput = false;
  const DeltaLayer* nets;
  const Span* spans;
  unsigned span_count;

  EachNet(const DeltaStack& stack, const Batch& batch)
      : nets(stack.on_device), spans(batch.tables.spans), span_count(static_cast<unsigned>(batch.spans.size())) {}
  __device__ DeltaLayer layer() const { return nets[blockIdx.z / span_count]; }
  __device__ Span span() const { return spans[blockIdx.z % span_count]; }
  __device__ Rows share(Rows rows) const {
    rows.data = rows.row<half>(0) + blockIdx.z / span_count * rows.width;
    return rows;
  }
};

}  // namespace pflash::gpu
