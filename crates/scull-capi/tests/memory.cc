// Prints the page faults after the largest input, and after many smaller ones. It takes a model with y = -x for
// x: f32[n], and the way to fill x: copy, mutable or share.
#include <sys/resource.h>

#include <algorithm>
#include <iostream>

#include "paddle_inference_api.h"

using namespace paddle_infer;

int main(int, char** argv) {
  const auto predictor = CreatePredictor(Config(argv[1], ""));
  const auto x = predictor->GetInputHandle("x"), y = predictor->GetOutputHandle("y");
  const std::string way = argv[2];
  const int largest = 3 << 20, runs = 50;
  std::vector<float> input(largest, 1), output(largest, 1);
  for (int run = 0; run <= runs; ++run) {
    const int length = largest - run * 1234567 % largest;
    x->Reshape({length});
    if (way == "copy") x->CopyFromCpu(input.data());
    if (way == "mutable") std::fill_n(x->mutable_data<float>(PlaceType::kCPU), length, 1);
    if (way == "share") x->ShareExternalData(input.data(), {length}, PlaceType::kCPU);
    predictor->Run();
    output[length - 1] = 0;
    y->CopyToCpu(output.data());
    if (output[length - 1] != -1) return 1;
    rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    if (run == 0 || run == runs) std::cout << usage.ru_minflt << '\n';
  }
}
