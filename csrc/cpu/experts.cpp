// A mixture of experts. The tokens are sorted by expert, so that each expert's weights are read once.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "cpu/cpu_backend.h"

namespace pflash::cpu {
namespace {

struct Choice {
  int expert;
  float weight;
  int row;  // among the sorted ones
};

void choose(const ExpertLayer& layer, const float* ratings, Choice* slots) {
  const ExpertShape& shape = layer.shape;
  std::vector<int> order(shape.count);
  std::iota(order.begin(), order.end(), 0);
  std::partial_sort(order.begin(), order.begin() + shape.chosen, order.end(), [&](int a, int b) {
    return std::pair(-ranked_as(ratings[a]), a) < std::pair(-ranked_as(ratings[b]), b);
  });
  float total = 0;
  for (int slot = 0; slot < shape.chosen; ++slot) {
    slots[slot] = {order[slot], std::exp(ratings[order[slot]] - ratings[order[0]]), 0};
    total += slots[slot].weight;
  }
  for (int slot = 0; slot < shape.chosen; ++slot) {
    slots[slot].weight = slots[slot].weight / total * (layer.scales ? layer.scales[order[slot]] : 1);
  }
  if (shape.shared_hidden) slots[shape.chosen] = {shape.count, 1 / (1 + std::exp(-ratings[shape.count])), 0};
}

// Returns each expert's first row, and then the number of rows.
std::vector<int> sort_by_expert(std::vector<Choice>& choices, int experts) {
  std::vector<int> starts(experts + 1);
  for (Choice& choice : choices) choice.row = starts[choice.expert + 1]++;
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  for (Choice& choice : choices) choice.row += starts[choice.expert];
  return starts;
}

Tensor weights_of(const ExpertRows& rows, int expert, int outputs) {
  const Tensor& all = parts_of(*rows.matrix)[0];
  return {all.row(rows.first + expert * rows.stride), all.type, outputs, all.columns, all.scale};
}

}  // namespace

void CpuBackend::rate_experts(const ExpertLayer& layer, const Operand& in, Rows ratings, Phase phase) {
  matmul(*layer.router, Operand::normed(in.rows, layer.router_norm ? layer.router_norm : in.weight, in.epsilon),
         ratings, Write::Replace, phase);
}

void CpuBackend::expect_experts(const ExpertLayer& layer, const Operand& in) {
  if (pool_.threads() == 1) return;
  const Operand first = Operand::normed(slice(in.rows, 0, 1, 0, in.rows.width), in.weight, in.epsilon);
  const Rows ratings = memory_.experts(layer, first, Phase::Decode).ratings;
  rate_experts(layer, first, ratings, Phase::Decode);
  std::vector<Choice> choices(layer.shape.slots());
  choose(layer, ratings.row<float>(0), choices.data());
  std::rotate(choices.begin(), choices.begin() + layer.shape.chosen, choices.end());  // the surest first
  std::vector<ThreadPool::Stretch> stretches;
  for (const Choice& choice : choices) {
    const ExpertBank& bank = layer.bank_of(choice.expert);
    for (const auto& [rows, outputs] :
         {std::pair(bank.gate, bank.hidden), std::pair(bank.up, bank.hidden), std::pair(bank.down, in.rows.width)}) {
      const Tensor weights = weights_of(rows, choice.expert, outputs);
      stretches.push_back({weights.data, outputs * row_bytes(weights.type, weights.columns)});
    }
  }
  pool_.fetch_while_idle(stretches);
}

void CpuBackend::add_experts(const ExpertLayer& layer, const Operand& in, Rows residual, Phase phase) {
  const ExpertShape& shape = layer.shape;
  const int width = residual.width, slots = shape.slots(), widest = shape.widest();
  const Memory::Experts memory = memory_.experts(layer, in, phase);
  rate_experts(layer, in, memory.ratings, phase);
  std::vector<Choice> choices(residual.count * slots);
  pool_.run(residual.count,
            [&](int token) { choose(layer, memory.ratings.row<float>(token), &choices[token * slots]); });
  const std::vector<int> starts = sort_by_expert(choices, shape.ratings());

  // An expert's quantised rows lie end to end, however narrow they are.
  const auto quantised = [&](int expert, int row, int columns) {
    const size_t first = size_t{1} * starts[expert] * (std::max(width, widest) / kGroup);
    return memory.quantised ? memory.quantised + first + (row - starts[expert]) * (columns / kGroup) : nullptr;
  };
  const auto quantize = [&](const Choice& choice, Rows rows, int columns) {
    if (!memory.quantised) return;
    kernels_.quantize(rows.row<float>(choice.row), columns / kGroup * kGroup,
                      quantised(choice.expert, choice.row, columns));
  };
  std::vector<MatmulTask> tasks;
  const auto add_tasks = [&](int expert, const ExpertRows& rows, Rows from, Rows to, int first_output, int outputs) {
    const Tensor weights = weights_of(rows, expert, outputs);
    const int first = starts[expert], count = starts[expert + 1] - first;
    tasks.push_back({weights, slice(from, first, count, 0, weights.columns), quantised(expert, first, weights.columns),
                     slice(to, first, count, first_output, outputs), Write::Replace, phase});
  };
  const auto run_experts = [&](auto add) {
    tasks.clear();
    for (int expert = 0; expert < shape.ratings(); ++expert) {
      if (starts[expert + 1] > starts[expert]) add(expert, layer.bank_of(expert));
    }
    multiply(tasks);
  };

  pool_.run(static_cast<int>(choices.size()), [&](int index) {
    const Choice& choice = choices[index];
    rms_norm(in.rows.row<float>(index / slots), in.weight, width, in.epsilon, memory.sorted.row<float>(choice.row));
    quantize(choice, memory.sorted, width);
  });
  run_experts([&](int expert, const ExpertBank& bank) {
    add_tasks(expert, bank.gate, memory.sorted, memory.hidden, 0, bank.hidden);
    add_tasks(expert, bank.up, memory.sorted, memory.hidden, widest, bank.hidden);
  });
  pool_.run(static_cast<int>(choices.size()), [&](int index) {
    const Choice& choice = choices[index];
    float* gates = memory.hidden.row<float>(choice.row);
    const int hidden = layer.bank_of(choice.expert).hidden;
    shape.gelu ? gate_row_by_gelu(gates, gates + widest, hidden, gates)
               : kernels_.silu(gates, gates + widest, hidden, gates);
    quantize(choice, memory.hidden, hidden);
  });
  run_experts([&](int expert, const ExpertBank& bank) {
    add_tasks(expert, bank.down, memory.hidden, memory.sorted, 0, width);
  });
  const int pieces = ceil_div(pool_.threads(), residual.count), piece = round_up(ceil_div(width, pieces), 16);
  pool_.run(residual.count * pieces, [&](int task) {
    const int token = task / pieces, begin = task % pieces * piece, end = std::min(width, begin + piece);
    float* sums = residual.row<float>(token);
    for (int slot = 0; slot < slots; ++slot) {
      const Choice choice = choices[token * slots + slot];
      const float* result = memory.sorted.row<float>(choice.row);
      for (int i = begin; i < end; ++i) sums[i] += choice.weight * result[i];
    }
  });
}

}  // namespace pflash::cpu
