// A decoder as data: a spec for each layer.
#pragma once

#include <optional>
#include <variant>
#include <vector>

#include "core/experts.h"
#include "core/fp8.h"
#include "core/layers.h"

namespace pflash {

// A GELU-gated network whose result is normed. Experts may work beside it.
struct NormedNetworkShape {
  int hidden;
  std::optional<ExpertShape> experts;
};

// A plain network is given by its hidden width.
using FeedForwardShape = std::variant<int, ExpertShape, NormedNetworkShape>;

inline const ExpertShape* experts_of(const FeedForwardShape& shape) {
  const auto* normed = std::get_if<NormedNetworkShape>(&shape);
  return normed && normed->experts ? &*normed->experts : std::get_if<ExpertShape>(&shape);
}

struct LayerShape {
  std::variant<AttentionShape, DeltaShape> mixer;
  FeedForwardShape feed_forward;

  // Then so do all later layers, and none of them leaves anything for later tokens.
  bool borrows() const {
    const auto* attention = std::get_if<AttentionShape>(&mixer);
    return attention && !attention->stores();
  }
};

// See block_draft.h.
struct DraftShape {
  std::vector<int> taps;  // the decoder's blocks whose inputs it reads
  std::vector<AttentionShape> layers;
  int hidden, block_rows, mask_token;
  int mixing_taps, mixing_group, rank, shortlist;  // DFlash has 0, 0, 0 and 1
  float epsilon, features_epsilon;
};

struct DecoderShape {
  int vocabulary, width;
  float epsilon;
  std::vector<LayerShape> layers;       // of the whole trunk,
  int loaded_layers;                    // of which a drafter needs only the first
  std::optional<LayerShape> predictor;  // the multi-token-prediction block, if it is to be loaded
  TensorType key_type = TensorType::F16, value_type = TensorType::F16;
  Fp8Switches fp8 = {};
  float logit_cap = 0;  // 0 if there is none
  int input_width = 0;  // of each layer's own input, if they have any
  std::optional<DraftShape> draft = {};

  // Its later layers read what a pass keeps from the earlier ones.
  bool is_indivisible() const { return input_width > 0 || (!layers.empty() && layers.back().borrows()); }

  // What a scoring head's queries and keys are like.
  const AttentionShape& first_attention() const {
    for (const LayerShape& layer : layers) {
      const auto* attention = std::get_if<AttentionShape>(&layer.mixer);
      if (attention && !attention->window) return *attention;
    }
    throw Error("the model has no layer that attends to all tokens");
  }
};

}  // namespace pflash
