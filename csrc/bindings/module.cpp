// pflash._native. Calls that compute release the GIL.
#include "bindings/binding.h"
#include "core/counting_backend.h"
#include "core/file_guard.h"
#include "cpu/cpu_backend.h"
#include "gpu/memory.h"
#include "model/encoder.h"
#include "model/pass.h"
#include "model/tower.h"
#include "score/budget_walk.h"
#include "score/reading.h"
#include "self_test/self_test.h"

#ifdef PFLASH_GPU
#include "gpu/gpu_backend.h"
#endif

using namespace py::literals;

namespace pflash {
namespace {

using ReleaseGil = py::call_guard<py::gil_scoped_release>;

// A Tensor with the array that it points into.
struct OwnedTensor {
  Array<uint8_t> bytes;
  Tensor view;

  OwnedTensor(Array<uint8_t> data, int type, int rows, int columns, float scale)
      : bytes(std::move(data)), view{bytes.data(), static_cast<TensorType>(type), rows, columns, scale} {
    require(rows > 0 && columns > 0 && static_cast<size_t>(bytes.size()) == rows * row_bytes(view.type, columns),
            "a tensor's bytes do not match its shape");
    const int alignment = with_format(view.type, [](auto format) { return decltype(format)::kAlignment; });
    require(reinterpret_cast<uintptr_t>(view.data) % alignment == 0, "a tensor's data is misaligned");
  }
};
using OwnedTensors = std::map<std::string, std::vector<OwnedTensor>>;

// Builds a T whose weights stay alive as long as it does, whichever object holds it last.
template <class T, class... Arguments>
std::shared_ptr<T> make_with_weights(const OwnedTensors& owned, Arguments&&... arguments) {
  TensorMap tensors;
  for (const auto& [name, parts] : owned) {
    for (const OwnedTensor& part : parts) tensors[name].push_back(part.view);
  }
  std::unique_ptr<T> made;
  {
    const py::gil_scoped_release released;
    made = std::make_unique<T>(std::forward<Arguments>(arguments)..., tensors);
  }
  return std::shared_ptr<T>(made.release(), [kept = owned](T* object) mutable {
    delete object;
    const py::gil_scoped_acquire acquired;
    kept.clear();
  });
}

std::shared_ptr<Backend> open_cpu(int threads, const std::string& name) {
  for (const cpu::Kernels* kernels : cpu::available_kernels()) {
    if (name == kernels->name()) return std::make_shared<cpu::CpuBackend>(*kernels, threads);
  }
  throw Error("this CPU cannot run the " + name + " kernels");
}

std::shared_ptr<Backend> open_gpu([[maybe_unused]] int index, [[maybe_unused]] const std::string& kernels) {
#ifdef PFLASH_GPU
  using Choice = gpu::KernelChoice;
  return gpu::open_backend(index, kernels == "portable" ? Choice::Portable
                                  : kernels == "common" ? Choice::Common
                                                        : Choice::Fastest);
#else
  throw Error("this build has no GPU support");
#endif
}

// `kind` is cpu, cuda or hip, whichever of them this build has.
std::shared_ptr<Backend> open_counting(const std::string& kind, bool portable) {
  if (kind == "cpu") return std::make_shared<CountingBackend<cpu::Memory>>(kind, *cpu::available_kernels().front());
  return std::make_shared<CountingBackend<gpu::Memory>>(kind, gpu::uses_library(kind, portable));
}

void bind_backends(py::module_& module) {
#ifdef PFLASH_GPU
  module.attr("GPU_BACKEND") = PFLASH_GPU;
  module.def("gpu_count", &gpu::device_count);
#else
  module.def("gpu_count", [] { return 0; });
  module.attr("GPU_BACKEND") = py::none();
#endif
  py::enum_<Use>(module, "Use")
      .value("WEIGHTS", Use::Weights)
      .value("KV", Use::Kv)
      .value("STATE", Use::State)
      .value("WORKSPACE", Use::Workspace)
      .value("READINGS", Use::Readings);
  py::class_<CardMemory>(module, "CardMemory")
      .def_readonly("free", &CardMemory::free)
      .def_readonly("total", &CardMemory::total)
      .def_readonly("is_integrated", &CardMemory::is_integrated);
  py::class_<Backend, std::shared_ptr<Backend>>(module, "Backend")
      .def_property_readonly("description", &Backend::description)
      .def_property_readonly("card_memory", &Backend::card_memory)
      .def_property_readonly("multiplies_fp8", &Backend::multiplies_fp8)
      .def_property_readonly("used_bytes", &Backend::used_bytes)
      .def_property_readonly("pinned_bytes", &Backend::pinned_bytes)
      .def_property_readonly("peak_bytes", &Backend::peak_bytes)
      .def("peak_bytes_for", &Backend::peak_bytes_for)
      .def("prefer_integers", &Backend::prefer_integers)
      .def("time_long_product", &test::time_long_product, ReleaseGil())
      .def("set_limit", &Backend::set_limit)
      .def("reset_peak", &Backend::reset_peak);
  module.def("cpu_kernel_sets", [] {
    std::vector<std::string> names;
    for (const cpu::Kernels* kernels : cpu::available_kernels()) names.push_back(kernels->name());
    return names;
  });
  module.def(
      "self_test",
      [](Backend& backend, bool is_short, bool with_fp8, bool with_experts, bool with_integers) {
        test::Verdict verdict = test::self_test(backend, is_short, {with_fp8, with_experts, with_integers});
        return std::make_pair(verdict.passed, std::move(verdict.failures));
      },
      ReleaseGil());
  module.def("open_cpu", &open_cpu, "threads"_a, "kernels"_a);
  module.def("open_gpu", &open_gpu, "index"_a, "kernels"_a, ReleaseGil());
  module.def("open_counting", &open_counting, "kind"_a, "portable"_a);
}

Array<float> logits_array(const Pass& pass) {
  const std::vector<int> shape{pass.logit_rows(), pass.decoder().shape().vocabulary};
  using Lent = std::shared_ptr<Buffer>;
  const Lent lent = pass.decoder().lend_host_logits(pass.logit_rows());
  if (!lent) return Array<float>(shape);
  const py::capsule owner(new Lent(lent), [](void* held) { delete static_cast<Lent*>(held); });
  return Array<float>(shape, reinterpret_cast<float*>(lent->get()), owner);
}

void bind_model(py::module_& module) {
  py::class_<FileGuard>(module, "FileGuard")
      .def(py::init([](const Array<uint8_t>& mapping, int descriptor, std::string path) {
        return std::make_unique<FileGuard>(mapping.data(), mapping.size(), descriptor, std::move(path));
      }))
      .def_static("require_unchanged", [](const Array<uint8_t>& data) { FileGuard::require_unchanged(data.data()); });
  py::class_<OwnedTensor>(module, "Tensor")
      .def(py::init<Array<uint8_t>, int, int, int, float>(), "data"_a, "type"_a, "rows"_a, "columns"_a, "scale"_a = 1);
  py::enum_<Projects>(module, "Projects")
      .value("KEYS_AND_VALUES", Projects::KeysAndValues)
      .value("KEYS", Projects::Keys)
      .value("NEITHER", Projects::Neither);
  py::class_<AttentionShape>(module, "AttentionShape")
      .def(py::init<int, int, int, int, bool, bool, float, int, Projects, bool, bool>(), "heads"_a, "kv_heads"_a,
           "head_size"_a, "rotary_size"_a, "adjacent_pairs"_a, "gated"_a, "rotary_gain"_a, "window"_a, "projects"_a,
           "norms_values"_a, "sees_ahead"_a);
  py::class_<DeltaShape>(module, "DeltaShape")
      .def(py::init<int, int, int, int, int>(), "key_heads"_a, "value_heads"_a, "key_size"_a, "value_size"_a, "taps"_a);
  py::enum_<TensorType>(module, "KvType")
      .value("F16", TensorType::F16)
      .value("BF16", TensorType::BF16)
      .value("Q8_0", TensorType::Q8_0)
      .value("Q4_0", TensorType::Q4_0);
  py::enum_<ScaleRule>(module, "ScaleRule")
      .value("AMAX", ScaleRule::Amax)
      .value("POW2", ScaleRule::Pow2)
      .value("BEST", ScaleRule::Best);
  py::class_<Fp8Switches>(module, "Fp8Switches")
      .def(py::init<bool, bool, bool, bool, ScaleRule>(), "prefill"_a, "weights"_a, "head"_a, "linear_attention"_a,
           "rule"_a);
  py::class_<ExpertShape>(module, "ExpertShape")
      .def(py::init<int, int, int, int>(), "count"_a, "chosen"_a, "hidden"_a, "shared_hidden"_a);
  py::class_<NormedNetworkShape>(module, "NormedNetworkShape")
      .def(py::init<int, std::optional<ExpertShape>>(), "hidden"_a, "experts"_a);
  py::class_<LayerShape>(module, "LayerShape")
      .def(py::init<std::variant<AttentionShape, DeltaShape>, FeedForwardShape>(), "mixer"_a, "feed_forward"_a);
  py::class_<DraftShape>(module, "DraftShape")
      .def(py::init<std::vector<int>, std::vector<AttentionShape>, int, int, int, int, int, int, int, float, float>());
  py::class_<DecoderShape>(module, "DecoderShape")
      .def(py::init<int, int, float, std::vector<LayerShape>, int, std::optional<LayerShape>, TensorType, TensorType,
                    Fp8Switches, float, int, std::optional<DraftShape>>(),
           "vocabulary"_a, "width"_a, "epsilon"_a, "layers"_a, "loaded_layers"_a, "predictor"_a, "key_type"_a,
           "value_type"_a, "fp8"_a, "logit_cap"_a, "input_width"_a, "draft"_a);

  py::class_<Sequence, std::shared_ptr<Sequence>>(module, "Sequence")
      .def_property_readonly("length", &Sequence::length)
      .def("fork", &Sequence::fork)
      .def("prefix", &Sequence::prefix)
      .def("spill", &Sequence::spill, "pinned"_a = false, "pages_too"_a = false, "most_bytes"_a = SIZE_MAX,
           ReleaseGil())
      .def_property_readonly("is_on_host", &Sequence::is_on_host)
      .def_property_readonly("has_state_on_device", &Sequence::has_state_on_device)
      .def("bring_back", &Sequence::bring_back, ReleaseGil())
      .def_property_readonly("block_count", &Sequence::block_count)
      .def("block_bytes", &Sequence::block_bytes)
      .def(
          "read_block",
          [](const Sequence& sequence, int block, size_t start, py::array_t<uint8_t, py::array::c_style> into) {
            const BlockPool::Slice slice{start, static_cast<size_t>(into.size())};
            uint8_t* data = into.mutable_data();
            const py::gil_scoped_release released;
            sequence.read_block(block, slice, data);
          },
          "block"_a, "start"_a, "into"_a.noconvert())
      .def_property("lags", &Sequence::lags, &Sequence::restore_lags)
      .def("start_restoring", &Sequence::start_restoring)
      .def("write_block", [](Sequence& sequence, int block, size_t start, const Array<uint8_t>& bytes) {
        const BlockPool::Slice slice{start, static_cast<size_t>(bytes.size())};
        const py::gil_scoped_release released;
        sequence.write_block(block, slice, bytes.data());
      });
  module.def("bytes_held", &Sequence::bytes_held);
  module.attr("PAGE_TOKENS") = kPageTokens;
  using SharedBackend = std::shared_ptr<Backend>;
  py::class_<Placement>(module, "Placement")
      .def(py::init<std::vector<SharedBackend>, std::vector<int>, SharedBackend, int>(), "backends"_a,
           "starts"_a = std::vector<int>(), "host"_a = py::none(), "host_blocks"_a = 0);
  py::class_<Decoder, std::shared_ptr<Decoder>>(module, "Decoder")
      .def(py::init([](const Placement& placement, const DecoderShape& shape, const OwnedTensors& tensors) {
        return make_with_weights<Decoder>(tensors, placement, shape);
      }))
      .def_property_readonly("stage_ends", &Decoder::stage_ends)
      .def("synchronize", &Decoder::synchronize, ReleaseGil())
      .def("new_sequence", &Decoder::new_sequence)
      .def("park", &Decoder::park, ReleaseGil())
      .def("unpark", &Decoder::unpark, ReleaseGil())
      .def("predict", &Decoder::predict, ReleaseGil())
      .def_property_readonly("predicts", &Decoder::predicts)
      .def_property_readonly("pages_in_use", &Decoder::pages_in_use)
      .def_property_readonly("states_in_use", &Decoder::states_in_use)
      .def_property_readonly("kv_bytes_per_token", &Decoder::kv_bytes_per_token)
      .def_property_readonly("recurrent_bytes", &Decoder::recurrent_bytes)
      .def_property_readonly("state_bytes_in_use", &Decoder::state_bytes_in_use);

  py::enum_<Phase>(module, "Phase").value("PREFILL", Phase::Prefill).value("DECODE", Phase::Decode);
  py::class_<Embeddings, std::shared_ptr<Embeddings>>(module, "Embeddings")
      .def(py::init([](SharedBackend backend, const Array<float>& values) {
        require(backend && values.ndim() == 2 && values.size() > 0, "embeddings must be a matrix on a back end");
        auto made = std::make_shared<Embeddings>(backend, values.shape(0), values.shape(1));
        backend->upload(made->rows().data, values.data(), values.nbytes());
        return made;
      }))
      .def("read", [](const Embeddings& embeddings) {
        Array<float> values({embeddings.rows().count, embeddings.rows().width});
        embeddings.backend().download(values.mutable_data(), embeddings.rows().data, values.nbytes());
        return values;
      });
  py::class_<Insert>(module, "Insert")
      .def(py::init<std::shared_ptr<Embeddings>, int, int, int, int, int, bool>(), "embeddings"_a, "first_row"_a,
           "rows"_a, "position"_a, "placeholder"_a, "columns"_a = 0, "is_two_way"_a = false)
      .def_readonly("embeddings", &Insert::embeddings)
      .def_readonly("position", &Insert::position)
      .def_readonly("rows", &Insert::rows);
  py::class_<Feed>(module, "Feed")
      .def(py::init([](std::shared_ptr<Sequence> sequence, const Array<int>& tokens, int logit_rows, bool tentative,
                       std::vector<Insert> inserts) {
             return Feed{std::move(sequence), to_vector(tokens), logit_rows, tentative, std::move(inserts)};
           }),
           "sequence"_a, "tokens"_a, "logit_rows"_a = 0, "tentative"_a = false, "inserts"_a = std::vector<Insert>());
  py::class_<Pass>(module, "Pass")
      .def(py::init<std::shared_ptr<Decoder>, std::vector<Feed>, Phase, const Pass*>(), "decoder"_a, "feeds"_a,
           "phase"_a, "leader"_a = py::none())
      .def(
          "start_until", [](Pass& pass, int block) { pass.run_until(block); }, ReleaseGil())
      .def(
          "run_until",
          [](Pass& pass, int block) {
            pass.run_until(block);
            pass.decoder().synchronize();
          },
          ReleaseGil())
      .def("keep", &Pass::keep, ReleaseGil())
      .def("finish_on_device", &Pass::finish, ReleaseGil())
      .def("finish", [](Pass& pass) {
        Array<float> logits = logits_array(pass);
        float* data = logits.mutable_data();
        {
          const py::gil_scoped_release released;
          pass.finish().read(0, pass.logit_rows(), data);
        }
        return logits;
      });
}

// Runs `work` without the GIL, and returns its floats as an array.
template <class Work>
Array<float> computed(Work work) {
  std::vector<float> values;
  {
    const py::gil_scoped_release released;
    values = work();
  }
  return Array<float>(values.size(), values.data());
}

void bind_sampling(py::module_& module) {
  module.attr("NO_TOKEN") = kNoToken;
  py::class_<DrawRule>(module, "DrawRule")
      .def(py::init<float, int, float, float, uint64_t, uint64_t>(), "temperature"_a, "top_k"_a, "top_p"_a, "min_p"_a,
           "seed"_a, "position"_a);
  py::class_<DrawOrder>(module, "DrawOrder")
      .def(py::init([](const DrawRule& rule) { return DrawOrder{rule, {}, {}}; }))
      .def("allow", [](DrawOrder& order, const Array<uint8_t>& bits) { order.allowed = to_vector(bits); })
      .def("change",
           [](DrawOrder& order, const Array<int>& tokens, const Array<float>& changes) {
             require(changes.size() == 3 * tokens.size(), "each token needs a bias, a ratio and a penalty");
             const float* values = changes.data();
             for (const int token : to_vector(tokens))
               order.changes.push_back({token, values[0], values[1], values[2]}), values += 3;
           })
      .def("draw", [](const DrawOrder& order, const Array<float>& logits) {
        std::vector<float> values = to_vector(logits);
        const py::gil_scoped_release released;
        return draw_on_host(std::move(values), order);
      });
  py::class_<DeviceLogits>(module, "DeviceLogits")
      .def("draw", &DeviceLogits::draw, ReleaseGil())
      .def("best", &DeviceLogits::best, ReleaseGil())
      .def("row", [](const DeviceLogits& logits, int row) {
        return computed([&] {
          std::vector<float> values(logits.rows().width);
          logits.read(row, 1, values.data());
          return values;
        });
      });
}

void bind_encoder(py::module_& module) {
  py::enum_<Activation>(module, "Activation").value("GELU", Activation::Gelu).value("TANH_GELU", Activation::TanhGelu);
  py::enum_<Pooling>(module, "Pooling").value("MEAN", Pooling::Mean).value("FIRST", Pooling::First);
  py::class_<BlocksShape>(module, "BlocksShape")
      .def(py::init<int, int, int, int, float, Activation, bool, bool, bool>(), "width"_a, "blocks"_a, "heads"_a,
           "ffn_width"_a, "epsilon"_a, "activation"_a, "post_norm"_a, "centred_norms"_a = true, "is_gated"_a = false);
  py::class_<EncoderShape>(module, "EncoderShape")
      .def(py::init<int, int, BlocksShape, Pooling>(), "vocabulary"_a, "positions"_a, "blocks"_a, "pooling"_a);
  py::class_<Encoder, std::shared_ptr<Encoder>>(module, "Encoder")
      .def(py::init([](std::shared_ptr<Backend> backend, const EncoderShape& shape, const OwnedTensors& tensors) {
        return make_with_weights<Encoder>(tensors, std::move(backend), shape);
      }))
      .def("embed", [](Encoder& encoder, const Array<int>& tokens, const Array<int>& lengths, int blocks) {
        return computed(
            [&, ids = to_vector(tokens), sizes = to_vector(lengths)] { return encoder.embed(ids, sizes, blocks); });
      });
}

void bind_tower(py::module_& module) {
  py::class_<TowerShape>(module, "TowerShape")
      .def(py::init<BlocksShape, int, int, bool, bool, float, int>(), "blocks"_a, "patch_side"_a, "merge"_a, "pools"_a,
           "turns_by_halves"_a, "input_epsilon"_a, "output_width"_a);
  py::class_<Tower, std::shared_ptr<Tower>>(module, "Tower")
      .def(py::init([](std::shared_ptr<Backend> backend, const TowerShape& shape, const OwnedTensors& tensors) {
        return make_with_weights<Tower>(tensors, std::move(backend), shape);
      }));
  py::class_<TowerPass>(module, "TowerPass")
      .def(py::init([](std::shared_ptr<Tower> tower, const Array<uint8_t>& pixels, const Array<int>& indices,
                       const Array<float>& weights) {
        require(tower && pixels.ndim() == 4 && pixels.shape(3) == 3, "pixels must be [tile][line][pixel][colour]");
        const auto size = [&](int axis) { return static_cast<int>(pixels.shape(axis)); };
        const Picture picture{pixels.data(), size(0), size(1), size(2), to_vector(indices), to_vector(weights)};
        const py::gil_scoped_release released;
        return std::make_unique<TowerPass>(std::move(tower), picture);
      }))
      .def("advance", &TowerPass::advance, ReleaseGil())
      .def("finish", &TowerPass::finish, ReleaseGil());
}

void bind_scoring(py::module_& module) {
  py::class_<TapShape>(module, "TapShape").def(py::init<int, std::vector<int>>(), "block"_a, "key_heads"_a);
  py::class_<ProbeShape>(module, "ProbeShape")
      .def(py::init<int, int, float, bool>(), "hidden"_a, "outputs"_a, "epsilon"_a, "exact_gelu"_a);
  py::class_<HeadShape>(module, "HeadShape")
      .def(py::init<std::vector<TapShape>, std::vector<ProbeShape>, bool>(), "taps"_a, "probes"_a, "rotary"_a);
  py::class_<Head, std::shared_ptr<Head>>(module, "Head")
      .def(py::init([](std::shared_ptr<Decoder> drafter, const HeadShape& shape, const OwnedTensors& tensors) {
        return make_with_weights<Head>(tensors, std::move(drafter), shape);
      }))
      .def_property_readonly("drafter", &Head::drafter)
      .def("release_scratch", &Head::release_scratch, ReleaseGil());
  py::class_<Reading>(module, "Reading")
      .def(py::init<std::shared_ptr<Head>, int, int, bool>(), "head"_a, "key_slots"_a, "query_slots"_a,
           "keeps_features"_a)
      .def("read",
           [](Reading& reading, std::vector<Feed> feeds, const Array<int>& key_slots, const Array<int>& query_slots) {
             const std::vector<int> keys = to_vector(key_slots), queries = to_vector(query_slots);
             const py::gil_scoped_release released;
             reading.read(std::move(feeds), keys, queries);
           })
      .def("spill", &Reading::spill, ReleaseGil())
      .def("copy_keys", &Reading::copy_keys, ReleaseGil())
      .def("copy_queries", &Reading::copy_queries, ReleaseGil())
      .def("mass",
           [](Reading& reading, int first, int end, const Array<uint8_t>& visible) {
             return computed([&, flags = to_vector(visible)] { return reading.mass(first, end, flags); });
           })
      .def("mass_of_rows",
           [](Reading& reading, const Array<int>& rows, const Array<uint8_t>& visible, bool per_head) {
             return computed([&, slots = to_vector(rows), flags = to_vector(visible)] {
               return reading.mass_of_rows(slots, flags, per_head);
             });
           })
      .def("peak_mass", [](Reading& reading, int first, int end,
                           int last_key) { return computed([&] { return reading.peak_mass(first, end, last_key); }); })
      .def("probe_values",
           [](Reading& reading, int probe) { return computed([&] { return reading.probe_values(probe); }); })
      .def("features",
           [](Reading& reading, int begin, int end) { return computed([&] { return reading.features(begin, end); }); });
  py::class_<ReadingPass>(module, "ReadingPass")
      .def(py::init([](Reading& reading, std::vector<Feed> feeds, const Array<int>& keys, const Array<int>& queries) {
             return std::make_unique<ReadingPass>(reading, std::move(feeds), to_vector(keys), to_vector(queries));
           }),
           py::keep_alive<1, 2>())
      .def("advance", &ReadingPass::advance, ReleaseGil());
}

void bind_selection(py::module_& module) {
  py::enum_<WalkEnd>(module, "WalkEnd")
      .value("MANDATORY_EXCEEDS_BUDGET", WalkEnd::MandatoryExceedsBudget)
      .value("BUDGET_REACHED", WalkEnd::BudgetReached)
      .value("CANDIDATES_EXHAUSTED", WalkEnd::CandidatesExhausted)
      .value("TOP_P_REACHED", WalkEnd::TopPReached)
      .value("TOP_K_REACHED", WalkEnd::TopKReached);
  module.def(
      "walk_budget",
      [](const Array<int64_t>& tokens, const Array<double>& scores, const Array<bool>& mandatory, int64_t budget,
         bool skip_misfits, int64_t gap_tokens, double top_p, int64_t top_k) {
        require(scores.size() == tokens.size() && mandatory.size() == tokens.size(), "the arrays differ in length");
        std::vector<Candidate> candidates;
        for (py::ssize_t i = 0; i < tokens.size(); ++i)
          candidates.push_back({tokens.at(i), scores.at(i), mandatory.at(i)});
        Walk walk = walk_budget(candidates, {budget, skip_misfits, gap_tokens, top_p, top_k});
        return std::make_pair(std::move(walk.kept), walk.end);
      },
      "tokens"_a, "scores"_a, "mandatory"_a, "budget"_a, "skip_misfits"_a, "gap_tokens"_a = 0, "top_p"_a = 0,
      "top_k"_a = 0);
}

}  // namespace
}  // namespace pflash

PYBIND11_MODULE(_native, module) {
  py::register_exception<pflash::Error>(module, "NativeError", PyExc_RuntimeError);
  pflash::bind_backends(module);
  pflash::bind_sampling(module);
  pflash::bind_model(module);
  pflash::bind_encoder(module);
  pflash::bind_tower(module);
  pflash::bind_scoring(module);
  pflash::bind_selection(module);
  pflash::bind_text(module);
}
