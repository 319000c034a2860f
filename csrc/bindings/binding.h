// What the files of pflash._native share.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "model/weights.h"

namespace py = pybind11;
using namespace py::literals;

namespace pflash {

template <class T>
using Array = py::array_t<T, py::array::c_style | py::array::forcecast>;

template <class T>
std::vector<T> to_vector(const Array<T>& array) {
  return {array.data(), array.data() + array.size()};
}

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

void bind_readers(py::module_& module);
void bind_text(py::module_& module);

}  // namespace pflash
