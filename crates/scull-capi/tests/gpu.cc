// The C++ interface, and so the C one, on a GPU. It takes a model with y = 2x for x: f32[n, 2], and plays a program
// with memory and streams of its own, which it gets from the driver so that it builds without a toolkit.
#include <dlfcn.h>

#include <cstdlib>
#include <iostream>

#include "paddle_inference_api.h"

#define CHECK(condition) \
  if (!(condition)) std::cerr << "line " << __LINE__ << ": " #condition "\n", std::exit(1)

using namespace paddle_infer;
using Floats = std::vector<float>;

template <typename... Arguments>
static void Driver(const char* name, Arguments... arguments) {
  static void* library = dlopen("libcuda.so.1", RTLD_NOW);
  CHECK(reinterpret_cast<int (*)(Arguments...)>(dlsym(library, name))(arguments...) == 0);
}

static void Copy(void* to, const void* from, void* stream) {
  Driver("cuMemcpyAsync", to, from, 4 * sizeof(float), stream);
  Driver("cuStreamSynchronize", stream);
}

static Floats Read(Tensor& tensor) {
  Floats values(4);
  tensor.CopyToCpu(values.data());
  return values;
}

int main(int, char** argv) {
  void *context, *streams[2];
  float* own;
  Driver("cuInit", 0);
  Driver("cuDevicePrimaryCtxRetain", &context, 0);
  Driver("cuCtxPushCurrent_v2", context);
  Driver("cuMemAlloc_v2", &own, size_t{1} << 20);
  for (void*& stream : streams) Driver("cuStreamCreateWithPriority", &stream, 1, 0);
  const Floats first = {1, 2, 3, 4}, doubled = {2, 4, 6, 8}, quadrupled = {4, 8, 12, 16};

  Config config(argv[1], "");
  config.EnableUseGpu(10);
  const auto predictor = CreatePredictor(config);
  const auto x = predictor->GetInputHandle("x"), y = predictor->GetOutputHandle("y");
  x->Reshape({2, 2});
  x->CopyFromCpu(first.data());
  CHECK(predictor->Run() && y->place() == PlaceType::kCPU && Read(*y) == doubled);

  Copy(x->mutable_data<float>(PlaceType::kGPU), doubled.data(), nullptr);
  CHECK(predictor->Run() && y->place() == PlaceType::kGPU && Read(*y) == quadrupled);

  // The address of an output holds across runs and streams.
  PlaceType place;
  int size;
  const float* result = y->data<float>(&place, &size);
  CHECK(place == PlaceType::kGPU && size == 4);
  x->ShareExternalData(own, {2, 2}, PlaceType::kGPU);
  for (void* stream : streams) {
    Floats found(4);
    Copy(own, (stream == streams[0] ? first : doubled).data(), stream);
    CHECK(experimental::InternalUtils::RunWithExternalStream(predictor.get(), stream));
    Copy(found.data(), result, stream);
    CHECK(found == (stream == streams[0] ? doubled : quadrupled) && predictor->GetExecStream() == stream);
  }
  try {
    x->ShareExternalData(first.data(), {2, 2}, PlaceType::kGPU);
    CHECK(!"host memory passed for the GPU's");
  } catch (const std::runtime_error&) {
  }

  XpuConfig xpu;
  xpu.stream = streams[0], xpu.l3_ptr = own, xpu.l3_size = 1 << 20, xpu.context_gm_size = 20 << 20;
  Config for_xpu(argv[1], "");
  for_xpu.EnableXpu();
  for_xpu.SetXpuConfig(xpu);
  const auto clone = CreatePredictor(for_xpu)->Clone(streams[1]);
  clone->GetInputHandle("x")->Reshape({2, 2});
  clone->GetInputHandle("x")->CopyFromCpu(first.data());
  CHECK(clone->Run() && Read(*clone->GetOutputHandle("y")) == doubled && clone->TryShrinkMemory() >= 10 << 20);

  // The streams were only borrowed, and may go before the predictors.
  for (void* stream : streams) Driver("cuStreamSynchronize", stream), Driver("cuStreamDestroy_v2", stream);
  std::cout << "ok\n";
}
