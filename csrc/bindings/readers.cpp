// What reads a prompt and writes no tokens: the encoder, the vision tower, and the scoring head with the budget walk.
#include "bindings/binding.h"
#include "model/encoder.h"
#include "model/resample.h"
#include "model/tower.h"
#include "score/budget_walk.h"
#include "score/reading.h"

namespace pflash {
namespace {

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
      .def("embed", [](Encoder& encoder, const Array<int>& tokens, const Array<int>& lengths, int first, int end) {
        return computed(
            [&, ids = to_vector(tokens), sizes = to_vector(lengths)] { return encoder.embed(ids, sizes, first, end); });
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
  module.attr("RESAMPLE_BITS") = kResampleBits;
  module.def(
      "resample",
      [](const Array<uint8_t>& in, const Array<int>& firsts, const Array<int>& weights, Array<uint8_t>& out,
         int threads) {
        require(in.ndim() == 3 && out.ndim() == 3 && weights.ndim() == 2 && weights.shape(0) == firsts.size() &&
                    out.shape(0) == in.shape(0) && out.shape(1) == firsts.size() && out.shape(2) == in.shape(2),
                "the pictures and the taps do not match");
        const Taps taps{firsts.data(), weights.data(), static_cast<size_t>(firsts.size()),
                        static_cast<size_t>(weights.shape(1))};
        uint8_t* result = out.mutable_data();
        const py::gil_scoped_release released;
        resample(in.data(), in.shape(0), in.shape(1), in.shape(2), taps, result, threads);
      },
      "old"_a, "firsts"_a, "weights"_a, "new"_a.noconvert(), "threads"_a);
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

void bind_readers(py::module_& module) {
  bind_encoder(module);
  bind_tower(module);
  bind_scoring(module);
  bind_selection(module);
}

}  // namespace pflash
