// What the C++ headers share: errors and ownership. Include paddle_inference_api.h.
#pragma once

#include <memory>
#include <stdexcept>

#include "pd_inference_api.h"

namespace paddle_infer {
namespace detail {

// Throws if this thread's latest call to the C library failed.
inline void Check() {
  if (const char* message = scull_last_error()) throw std::runtime_error(message);
}

template <typename T>
T Checked(T result) {
  Check();
  return result;
}

[[noreturn]] inline void Refuse(const char* reason) { throw std::runtime_error(reason); }

struct Destroy {
  void operator()(PD_Config* owned) const { PD_ConfigDestroy(owned); }
  void operator()(PD_Predictor* owned) const { PD_PredictorDestroy(owned); }
  void operator()(PD_Tensor* owned) const { PD_TensorDestroy(owned); }
  void operator()(PD_Cstr* owned) const { PD_CstrDestroy(owned); }
  void operator()(PD_IOInfos* owned) const { PD_IOInfosDestroy(owned); }
  void operator()(PD_OneDimArrayCstr* owned) const { PD_OneDimArrayCstrDestroy(owned); }
  void operator()(PD_OneDimArrayInt32* owned) const { PD_OneDimArrayInt32Destroy(owned); }
  void operator()(PD_TwoDimArraySize* owned) const { PD_TwoDimArraySizeDestroy(owned); }
};

template <typename T>
using Owned = std::unique_ptr<T, Destroy>;

template <typename T>
Owned<T> Own(T* given) {
  return Owned<T>(Checked(given));
}

}  // namespace detail
}  // namespace paddle_infer
