#include "cpu/cpu_backend.h"

#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <fstream>
#include <new>

namespace pflash::cpu {
namespace {

constexpr std::align_val_t kAlignment{64};

struct HostMatrix final : Matrix {
  explicit HostMatrix(const std::vector<Tensor>& tensors) : Matrix(tensors), parts(tensors) {}
  std::vector<Tensor> parts;
};

const std::vector<Tensor>& parts_of(const Matrix& matrix) { return static_cast<const HostMatrix&>(matrix).parts; }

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

size_t CpuBackend::free_bytes() const {
  std::ifstream meminfo("/proc/meminfo");
  size_t kibibytes;
  for (std::string word; meminfo >> word;) {
    if (word == "MemAvailable:" && meminfo >> kibibytes) return kibibytes << 10;
  }
  return static_cast<size_t>(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE) / 2;
}

uint8_t* CpuBackend::acquire(size_t bytes) {
  return static_cast<uint8_t*>(::operator new(bytes, kAlignment, std::nothrow));
}

void CpuBackend::release(uint8_t* data) noexcept { ::operator delete(data, kAlignment); }

std::unique_ptr<Matrix> CpuBackend::load(const std::vector<Tensor>& parts) {
  return std::make_unique<HostMatrix>(parts);
}

void CpuBackend::embed(const Matrix& table, const Batch& batch, Rows out) {
  require(parts_of(table).size() == 1, "an embedding is a single tensor");
  pool_.run(out.count,
            [&](int row) { dequantize_row(parts_of(table)[0], batch.tables.rows[row].token, out.row<float>(row)); });
}

void CpuBackend::matmul(const Matrix& weights, const Operand& in, Rows out, Write write, Phase phase) {
  const std::vector<Tensor>& parts = parts_of(weights);
  const int width = weights.columns(), count = in.rows.count, groups = width / kGroup;
  const bool integers = kernels_.multiplies_integers() &&
                        std::any_of(parts.begin(), parts.end(), [](auto& part) { return is_quantised(part.type); });
  // The padding keeps the rows of a tile out of each other's cache sets.
  const Rows staged = in.step == Operand::Step::None ? in.rows : staged_.floats(*this, count, width + 16);
  QuantGroup* quantised = integers ? quantised_.reserve<QuantGroup>(*this, size_t{1} * count * groups) : nullptr;
  pool_.run(count, [&](int row) {
    const float* source = in.rows.row<float>(row);
    float* target = staged.row<float>(row);
    if (in.step == Operand::Step::RmsNorm) rms_norm(source, in.weight, width, in.epsilon, target);
    if (in.step == Operand::Step::SwiGlu) kernels_.silu(source, source + width, width, target);
    if (integers) kernels_.quantize(target, width, quantised + size_t{1} * row * groups);
  });
  multiply(parts, {{}, slice(staged, 0, count, 0, width), quantised, out, write, phase});
}

void CpuBackend::multiply(const std::vector<Tensor>& parts, MatmulTask whole) {
  // Decode streams weights from memory, so its tasks are long runs; prefill wants them short, for balance.
  const int tasks_per_thread = whole.phase == Phase::Decode ? 4 : 16;
  const int step = round_up(ceil_div(whole.out.width, pool_.threads() * tasks_per_thread), 32);
  std::vector<MatmulTask> tasks;
  int first_output = 0;
  for (const Tensor& part : parts) {
    for (int row = 0; row < part.rows; row += step) {
      MatmulTask& task = tasks.emplace_back(whole);
      task.weights = {part.row(row), part.type, std::min(step, part.rows - row), part.columns};
      task.out = slice(whole.out, 0, whole.out.count, first_output + row, task.weights.rows);
    }
    first_output += part.rows;
  }
  pool_.run(static_cast<int>(tasks.size()), [&](int index) { kernels_.matmul(tasks[index]); });
}

}  // namespace pflash::cpu
