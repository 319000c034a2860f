#include "cpu/cpu_backend.h"

#include <sys/mman.h>

#include <algorithm>
#include <cmath>
#include <new>

#include "core/file_guard.h"
#include "cpu/fp8.h"
#include "cpu/integers.h"

namespace pflash::cpu {
namespace {

constexpr int kDecodeRuns = 4;                     // of a product, for each thread
constexpr int kPrefillRows = 256;                  // of a run, which reads all activations once
constexpr int kDecodeStep = 4, kPrefillStep = 32;  // rows that the kernels take at once
constexpr std::align_val_t kAlignment{64};
constexpr size_t kHeader = 64;  // before each buffer, for its size
// Each request's thread allocates from one of malloc's arenas, and each arena would keep the most that it ever held.
#ifdef __SANITIZE_ADDRESS__
constexpr size_t kLeastMapped = SIZE_MAX;  // the sanitizer checks only what malloc gives
#else
constexpr size_t kLeastMapped = 256 << 10;
#endif
constexpr size_t kHugePage = 2 << 20;

// Linux starts a mapping of whole huge pages on one of them. What is added is never touched.
size_t mapped_bytes(size_t bytes) { return bytes < kHugePage ? bytes : round_up(bytes, kHugePage); }

// In small pages, a buffer's first use goes mostly to page faults, and it streams more slowly ever after.
void* map_memory(size_t bytes) {
  void* start = mmap(nullptr, mapped_bytes(bytes), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) return nullptr;
#ifdef MADV_HUGEPAGE
  madvise(start, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
#endif
  return start;
}

// A GPU's coarser arithmetic is emulated: both sides are rounded as they are there, and multiplied as floats.
void multiply_rounded(const Kernels& kernels, MatmulTask task, const Rounding& round) {
  const Tensor stored = task.weights;
  std::vector<float> rounded(size_t{1} * stored.rows * stored.columns);
  for (int row = 0; row < stored.rows; ++row) {
    float* values = &rounded[size_t{1} * row * stored.columns];
    dequantize_row(stored, row, values);
    round(values, stored.columns);
  }
  task.weights = {reinterpret_cast<const uint8_t*>(rounded.data()), TensorType::F32, stored.rows, stored.columns};
  kernels.matmul(task);
}

}  // namespace

float sum_of_squares(const float* values, int count) {
  float sums[8] = {};  // independent sums, so that the loop vectorises
  int i = 0;
  for (; i + 8 <= count; i += 8) {
    for (int lane = 0; lane < 8; ++lane) sums[lane] += values[i + lane] * values[i + lane];
  }
  float total = 0;
  for (; i < count; ++i) total += values[i] * values[i];
  for (const float sum : sums) total += sum;
  return total;
}

void rms_norm(const float* in, const float* weight, int count, float epsilon, float* out) {
  const float scale = 1 / std::sqrt(sum_of_squares(in, count) / count + epsilon);
  for (int i = 0; i < count; ++i) out[i] = in[i] * scale * weight[i];
}

std::string CpuBackend::description() const {
  return std::string("cpu (") + kernels_.name() + ", " + std::to_string(pool_.threads()) + " threads)";
}

uint8_t* CpuBackend::acquire(size_t bytes) {
  bytes += kHeader;
  void* start = bytes < kLeastMapped ? ::operator new(bytes, kAlignment, std::nothrow) : map_memory(bytes);
  if (!start) return nullptr;
  *static_cast<size_t*>(start) = bytes;
  return static_cast<uint8_t*>(start) + kHeader;
}

void CpuBackend::release(uint8_t* data) noexcept {
  void* start = data - kHeader;
  const size_t bytes = *static_cast<size_t*>(start);
  if (bytes < kLeastMapped) return ::operator delete(start, kAlignment);
  munmap(start, mapped_bytes(bytes));
}

std::unique_ptr<Matrix> CpuBackend::load(const std::vector<Tensor>& parts, const Fp8Use& fp8) {
  return memory_.matrix(parts, fp8, [&](const Tensor& part, TensorType stored, uint8_t* out) {
    const size_t bytes = part.rows * row_bytes(part.type, part.columns);
    if (stored == part.type) {
      pool_.run(static_cast<int>(ceil_div(bytes, kHugePage)), [&](int task) {
        const size_t at = task * kHugePage;
        std::memcpy(out + at, part.data + at, std::min(kHugePage, bytes - at));
      });
    } else {
      encode_e4m3(part, fp8, pool_, out);
    }
    FileGuard::require_unchanged(part.data);
    FileGuard::release(part.data, bytes);
  });
}

void CpuBackend::embed(const Matrix& table, const Batch& batch, Rows out) {
  require(parts_of(table).size() == 1, "an embedding is a single tensor");
  pool_.run(out.count,
            [&](int row) { dequantize_row(parts_of(table)[0], batch.tables.rows[row].token, out.row<float>(row)); });
}

void CpuBackend::matmul(const Matrix& weights, const Operand& in, Rows out, Write write, Phase phase) {
  const int width = weights.columns(), count = in.rows.count, groups = width / kGroup;
  const bool in_fp8 = weights.is_in_fp8(phase);
  const bool in_integers =
      !in_fp8 && prefers_integers_ && phase == Phase::Prefill && suits_integers(parts_of(weights), count);
  const Memory::Product memory = memory_.product(weights, in, phase, in_integers);
  pool_.run(count, [&](int row) {
    const float* source = in.rows.row<float>(row);
    float* target = memory.staged.row<float>(row);
    if (in.step == Operand::Step::RmsNorm) rms_norm(source, in.weight, width, in.epsilon, target);
    if (in.step == Operand::Step::SwiGlu) kernels_.silu(source, source + width, width, target);
    if (in.step == Operand::Step::None && target != source) std::copy_n(source, width, target);
    if (in_fp8) round_row(target, width, ScaleRule::Amax);
    if (in_integers) turn_and_round(target, width);
    if (memory.quantised) kernels_.quantize(target, width, memory.quantised + size_t{1} * row * groups);
  });
  std::vector<MatmulTask> products;
  int first_output = 0;
  for (const Tensor& part : parts_of(weights)) {
    products.push_back({part, slice(memory.staged, 0, count, 0, width), memory.quantised,
                        slice(out, 0, count, first_output, part.rows), write, phase});
    first_output += part.rows;
  }
  if (in_fp8) return multiply(products, [&](float* row, int size) { round_row(row, size, weights.fp8().rule); });
  multiply(products, in_integers ? turn_and_round : nullptr);
}

// Decode streams weights from memory, so its runs of rows are long; prefill wants them short, for balance. In decode,
// thread n starts on the nth share of every product, which is where `expect_experts` has sent its weights.
void CpuBackend::multiply(const std::vector<MatmulTask>& products, const Rounding& round) {
  const auto multiply_rows = [&](const MatmulTask& whole, int first, int end) {
    if (first == end) return;
    const MatmulTask task = rows_of(whole, first, end - first);
    round ? multiply_rounded(kernels_, task, round) : kernels_.matmul(task);
  };
  const auto cut = [](const MatmulTask& task, int64_t row, int step) {
    return static_cast<int>(std::min<int64_t>(round_up<int64_t>(row, step), task.weights.rows));
  };
  if (products.front().phase == Phase::Decode) {
    const int count = static_cast<int>(products.size()), runs = pool_.threads() * ceil_div(kDecodeRuns, count);
    return pool_.run(runs * count, [&](int index) {
      const MatmulTask& task = products[index % count];
      const auto start = [&](int64_t run) { return cut(task, task.weights.rows * run / runs, kDecodeStep); };
      multiply_rows(task, start(index / count), start(index / count + 1));
    });
  }
  // The products' outputs, laid end to end, are cut into runs of equal work.
  const auto row_work = [](const MatmulTask& it) { return int64_t{it.weights.columns} * it.in.count; };
  std::vector<int64_t> starts{0};
  int rows = 0;
  for (const MatmulTask& it : products) {
    starts.push_back(starts.back() + it.weights.rows * row_work(it));
    rows += it.weights.rows;
  }
  const int runs = pool_.threads() * std::max(ceil_div(rows, pool_.threads() * kPrefillRows), 2);
  pool_.run(runs, [&](int run) {
    const int64_t begin = starts.back() * run / runs, end = starts.back() * (run + 1) / runs;
    for (size_t index = std::upper_bound(starts.begin(), starts.end(), begin) - starts.begin() - 1; starts[index] < end;
         ++index) {
      const MatmulTask& task = products[index];
      const auto row_at = [&](int64_t work) {
        return cut(task, std::max<int64_t>(0, work - starts[index]) / row_work(task), kPrefillStep);
      };
      multiply_rows(task, row_at(begin), row_at(end));
    }
  });
}

}  // namespace pflash::cpu
