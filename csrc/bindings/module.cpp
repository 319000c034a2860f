// pflash._native, with its back ends and the decoder. Calls that compute release the GIL.
#include "bindings/binding.h"
#include "core/counting_backend.h"
#include "core/file_guard.h"
#include "cpu/cpu_backend.h"
#include "gpu/memory.h"
#include "model/pass.h"
#include "self_test/self_test.h"

#ifdef PFLASH_GPU
#include "gpu/gpu_backend.h"
#endif

namespace pflash {
namespace {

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
      .def("take_tokens", &Pass::take_tokens)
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
        const py::gil_scoped_release released;
        return draw_on_host(logits.data(), static_cast<int>(logits.size()), order);
      });
  py::class_<Drawing>(module, "Drawing").def("tokens", &Drawing::tokens, ReleaseGil());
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

}  // namespace
}  // namespace pflash

PYBIND11_MODULE(_native, module) {
  py::register_exception<pflash::Error>(module, "NativeError", PyExc_RuntimeError);
  pflash::bind_backends(module);
  pflash::bind_sampling(module);
  pflash::bind_model(module);
  pflash::bind_readers(module);
  pflash::bind_text(module);
}
