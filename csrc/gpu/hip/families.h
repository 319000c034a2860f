// How each family of AMD cards spreads sums += x y^T, for 16 x 16 blocks, over a wave. With line = lane % 16 and
// part = lane / 16, a lane gives row `line` of x and of y, and holds sums of column `line`:
//
//           instruction      wave   its values of the row   its sum i is of x's row
//   Rdna2   dot2 with DPP    32     all 16                  that lane 16 part + i gave
//   Rdna3   WMMA             32     all 16                  2 i + part
//   Rdna4   WMMA             32     8, from 8 part          8 part + i
//   Cdna    MFMA             64     4, from 4 part          4 part + i
#pragma once

namespace pflash::gpu {

enum class Family { Rdna2, Rdna3, Rdna4, Cdna };

template <Family Kind>
struct UnitShape {
  static constexpr int kWave = Kind == Family::Cdna ? 64 : 32;
  static constexpr int kRun = 256 / kWave;  // sums per lane
  static constexpr bool kWholeRows = Kind == Family::Rdna2 || Kind == Family::Rdna3;
  static constexpr int kPairs = kWholeRows ? 8 : kRun / 2;  // of values, per lane and operand
};

}  // namespace pflash::gpu
