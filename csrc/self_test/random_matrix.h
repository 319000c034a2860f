// Seeded weights of every type.
#pragma once

#include "self_test/twins.h"

namespace pflash::test {

using Type = TensorType;
constexpr Type kTypes[] = {Type::F32,     Type::F16,    Type::BF16,   Type::Q8_0,    Type::Q4_0,
                           Type::Q4_1,    Type::Q5_0,   Type::Q5_1,   Type::Q4_K,    Type::Q5_K,
                           Type::Q6_K,    Type::IQ4_NL, Type::IQ4_XS, Type::Q2_K,    Type::Q3_K,
                           Type::IQ2_XXS, Type::IQ2_XS, Type::IQ2_S,  Type::IQ3_XXS, Type::IQ3_S,
                           Type::MXFP4,   Type::IQ1_S,  Type::IQ1_M,  Type::NVFP4,   Type::F8_E4M3};

std::vector<uint8_t> random_blocks(Twister& random, Type type, size_t bytes);

// Differs between the parts of a matrix, after the first two.
inline float scale_of(Type type, size_t part) {
  return (type == Type::NVFP4 || type == Type::F8_E4M3 ? 0x1p-12f : 1) * (part < 2 ? 0.75f : 0.25f * part);
}

// Whether such weights are rounded to 8 bits a block at a time: see cpu/x86/folded_gemm.h.
inline bool is_folded(const Twins& twins, Type type, Phase phase) {
  return phase == Phase::Prefill && twins.fast.description().rfind("cpu (avx512", 0) == 0 &&
         (type == Type::Q4_K || type == Type::Q5_K || type == Type::Q6_K || type == Type::IQ4_XS);
}

struct RandomMatrix {
  std::vector<std::vector<uint8_t>> storage;
  std::unique_ptr<Matrix> matrix;

  RandomMatrix(Bench& bench, const std::vector<Type>& types, int rows_each, int columns, const Fp8Use& fp8 = {}) {
    std::vector<Tensor> parts;
    for (const Type type : types) {
      auto& bytes = storage.emplace_back(random_blocks(bench.random, type, rows_each * row_bytes(type, columns)));
      parts.push_back({bytes.data(), type, rows_each, columns, scale_of(type, parts.size())});
    }
    matrix = bench.backend.load(parts, fp8);
  }
};

}  // namespace pflash::test
