// paddle_infer::Tensor, over Scull's C library. Include paddle_inference_api.h.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "paddle_infer_declare.h"

namespace paddle_infer {

enum DataType { FLOAT32, INT64, INT32, UINT8, INT8, FLOAT16, BOOL, FLOAT64, BFLOAT16 };
enum class PlaceType { kUNK = -1, kCPU, kGPU, kXPU, kIPU, kCUSTOM };
enum class DataLayout { kUNK = -1, kAny, kNHWC, kNCHW };

namespace detail {

inline PD_DataType CodeOf(const float*) { return PD_DATA_FLOAT32; }
inline PD_DataType CodeOf(const double*) { return SCULL_DATA_FLOAT64; }
inline PD_DataType CodeOf(const int64_t*) { return PD_DATA_INT64; }
inline PD_DataType CodeOf(const int32_t*) { return PD_DATA_INT32; }
inline PD_DataType CodeOf(const uint8_t*) { return PD_DATA_UINT8; }
inline PD_DataType CodeOf(const int8_t*) { return PD_DATA_INT8; }
inline PD_DataType CodeOf(const bool*) { return SCULL_DATA_BOOL; }

// Paddle's C and C++ interfaces number the two wide integers differently.
inline DataType TypeOf(PD_DataType code) {
  if (code == PD_DATA_UNK) Refuse("Paddle's interface has no name for this tensor's type");
  return code == PD_DATA_INT32 ? INT32 : code == PD_DATA_INT64 ? INT64 : static_cast<DataType>(code);
}

}  // namespace detail

// One of a predictor's inputs or outputs. Copies refer to the same tensor.
class Tensor {
 public:
  void Reshape(const std::vector<int>& shape) {
    PD_TensorReshape(handle_.get(), shape.size(), const_cast<int*>(shape.data()));
    detail::Check();
  }

  template <typename T>
  void CopyFromCpu(const T* data) {
    scull_tensor_copy_from(handle_.get(), detail::CodeOf(data), data);
    detail::Check();
  }

  template <typename T>
  void CopyToCpu(T* data) const {
    scull_tensor_copy_to(handle_.get(), detail::CodeOf(data), data);
    detail::Check();
  }

  // Each run reads `data` afresh, so it must outlive them.
  template <typename T>
  void ShareExternalData(const T* data, const std::vector<int>& shape, PlaceType place,
                         DataLayout layout = DataLayout::kNCHW) {
    if (layout != DataLayout::kNCHW) detail::Refuse("shared data must be in the model's own layout, kNCHW");
    Reshape(shape);
    scull_tensor_share(handle_.get(), detail::CodeOf(data), data, static_cast<PD_PlaceType>(place));
    detail::Check();
  }

  template <typename T>
  T* mutable_data(PlaceType place) {
    const PD_DataType code = detail::CodeOf(static_cast<T*>(nullptr));
    void* data = scull_tensor_mutable_data(handle_.get(), code, static_cast<PD_PlaceType>(place));
    return static_cast<T*>(detail::Checked(data));
  }

  template <typename T>
  T* data(PlaceType* place, int* size) const {
    const PD_DataType code = detail::CodeOf(static_cast<T*>(nullptr));
    PD_PlaceType found = PD_PLACE_UNK;
    void* data = detail::Checked(scull_tensor_data(handle_.get(), code, place ? &found : nullptr, size));
    *place = static_cast<PlaceType>(found);
    return static_cast<T*>(data);
  }

  std::vector<int> shape() const {
    const auto sizes = detail::Own(PD_TensorGetShape(handle_.get()));
    return std::vector<int>(sizes->data, sizes->data + sizes->size);
  }

  void SetLoD(const std::vector<std::vector<size_t>>& lod) {
    std::vector<PD_OneDimArraySize> levels;
    for (const auto& level : lod) levels.push_back({level.size(), const_cast<size_t*>(level.data())});
    std::vector<PD_OneDimArraySize*> pointers;
    for (auto& level : levels) pointers.push_back(&level);
    PD_TwoDimArraySize array = {pointers.size(), pointers.data()};
    PD_TensorSetLod(handle_.get(), &array);
    detail::Check();
  }

  std::vector<std::vector<size_t>> lod() const {
    const auto array = detail::Own(PD_TensorGetLod(handle_.get()));
    std::vector<std::vector<size_t>> levels;
    for (size_t i = 0; i < array->size; ++i) {
      levels.emplace_back(array->data[i]->data, array->data[i]->data + array->data[i]->size);
    }
    return levels;
  }

  const std::string& name() const { return name_; }
  DataType type() const { return detail::TypeOf(detail::Checked(PD_TensorGetDataType(handle_.get()))); }
  PlaceType place() const { return static_cast<PlaceType>(detail::Checked(scull_tensor_place(handle_.get()))); }

 private:
  friend class Predictor;
  Tensor(PD_Tensor* handle, std::string name) : handle_(detail::Own(handle)), name_(std::move(name)) {}

  std::shared_ptr<PD_Tensor> handle_;
  std::string name_;
};

}  // namespace paddle_infer
