// head_replay KERNELS CASE. Runs recorded head inputs through one back end and the budget walk, and prints the
// segments' scores and the kept ones as JSON. tests/compression/tracing/test_native_replay.py writes the case from a
// real trace.
//
// A case is a list of arrays, each an i32 count and then its i32 or f32 values, in the order in which they are read.
#include <fstream>
#include <numeric>

#include "backends.h"
#include "score/budget_walk.h"
#include "self_test/twins.h"

using namespace pflash;

namespace {

template <class T>
std::vector<T> read_array(std::istream& file) {
  int count = 0;
  require(file.read(reinterpret_cast<char*>(&count), sizeof(count)) && count > 0, "the case is damaged");
  std::vector<T> values(count);
  require(!file.read(reinterpret_cast<char*>(values.data()), count * sizeof(T)).fail(), "the case is truncated");
  return values;
}

// The mass that the rows from `first_query` on give to those before them.
test::Floats replay_head(std::istream& file, test::Bench& bench) {
  const auto sizes = read_array<int>(file);
  const int width = sizes.at(0), heads = sizes.at(1), key_heads = sizes.at(2), size = sizes.at(3);
  const int first_query = sizes.at(4), end_query = sizes.at(5);
  const float epsilon = read_array<float>(file)[0];
  const auto features = read_array<float>(file), projection = read_array<float>(file);
  const float* norm = bench.upload(read_array<float>(file));
  const float* query_norm = bench.upload(read_array<float>(file));
  const float* key_norm = bench.upload(read_array<float>(file));

  Backend& backend = bench.backend;
  const int tokens = static_cast<int>(features.size()) / width, outputs = (heads + key_heads) * size;
  require(projection.size() == static_cast<size_t>(outputs) * width && end_query <= tokens, "the sizes do not match");
  const auto weights =
      backend.load({{reinterpret_cast<const uint8_t*>(projection.data()), TensorType::F32, outputs, width}}, {});
  const Rows projected = bench.blank_rows(tokens, outputs, backend.activation_type());
  backend.matmul(*weights,
                 Operand::normed({bench.upload(features), TensorType::F32, tokens, width, width}, norm, epsilon),
                 projected, Write::Replace, Phase::Prefill);

  std::vector<int> numbers(tokens);
  std::iota(numbers.begin(), numbers.end(), 0);
  const int* slots = bench.upload(numbers);
  float* queries = bench.upload(test::Floats(heads * tokens * size));
  float* keys = bench.upload(test::Floats(key_heads * tokens * size));
  backend.store_heads({0, heads, size, nullptr, query_norm, epsilon, slots, queries, tokens}, projected);
  backend.store_heads({heads * size, key_heads, size, nullptr, key_norm, epsilon, slots, keys, tokens}, projected);

  std::vector<uint8_t> visible(tokens);
  std::fill_n(visible.begin(), first_query, 1);
  const Rows mass = bench.rows(test::Floats(tokens), tokens, TensorType::F32);
  const int count = end_query - first_query;
  for (int head = 0; head < heads; ++head) {
    backend.add_attention_mass({queries + (head * tokens + first_query) * size,
                                keys + head / (heads / key_heads) * tokens * size, count, tokens, size,
                                bench.upload(visible), 1.0f / (heads * count), mass.row<float>(0)});
  }
  return bench.download(mass);
}

void replay_walk(std::istream& file, const test::Floats& mass) {
  const auto cuts = read_array<int>(file), mandatory = read_array<int>(file), rules = read_array<int>(file);
  const bool by_density = rules.at(2);
  std::vector<Candidate> candidates;
  std::printf("{\"scores\": [");
  for (size_t index = 0; index + 1 < cuts.size(); ++index) {
    double sum = 0;
    for (int token = cuts[index]; token < cuts[index + 1]; ++token) sum += mass.at(token);
    const int tokens = cuts[index + 1] - cuts[index];
    candidates.push_back({tokens, by_density ? sum / tokens : sum, mandatory.at(index) != 0});
    std::printf("%s%.9g", index ? ", " : "", candidates.back().score);
  }
  std::printf("], \"kept\": [");
  const Walk walk = walk_budget(candidates, {rules.at(0), rules.at(1) != 0});
  for (size_t index = 0; index < walk.kept.size(); ++index) std::printf("%s%d", index ? ", " : "", walk.kept[index]);
  std::printf("]}\n");
}

}  // namespace

int main(int count, char** arguments) {
  int status = 2;
  try {
    require(count == 3, "usage: head_replay reference|avx2|avx512|gpu CASE");
    status = test::kSkipped;
    const std::shared_ptr<Backend> backend = test::open_backend(arguments[1]);
    status = 1;
    std::ifstream file(arguments[2], std::ios::binary);
    test::Bench bench(*backend);
    replay_walk(file, replay_head(file, bench));
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return status;
  }
}
