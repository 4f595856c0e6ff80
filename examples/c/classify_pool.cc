// Prints the best class for each picture, with a thread and a predictor for each, through Paddle's C++ interface.
//
//     classify_pool MODEL_FOLDER PIXELS N C H W
//
// PIXELS is a file of N x C x H x W raw floats, already normalised for the model.
#include <algorithm>
#include <fstream>
#include <functional>
#include <future>
#include <iostream>
#include <numeric>

#include "paddle_inference_api.h"

static std::vector<float> Scores(paddle_infer::Predictor* predictor, std::vector<float> pixels,
                                 std::vector<int> shape) {
  auto input = predictor->GetInputHandle(predictor->GetInputNames()[0]);
  input->Reshape(shape);
  input->CopyFromCpu(pixels.data());
  predictor->Run();

  auto output = predictor->GetOutputHandle(predictor->GetOutputNames()[0]);
  const std::vector<int> sizes = output->shape();
  std::vector<float> scores(std::accumulate(sizes.begin(), sizes.end(), 1, std::multiplies<int>()));
  output->CopyToCpu(scores.data());
  return scores;
}

int main(int argc, char** argv) try {
  if (argc != 7) {
    std::cerr << "usage: " << argv[0] << " MODEL_FOLDER PIXELS N C H W\n";
    return 2;
  }
  const int pictures = std::stoi(argv[3]);
  const std::vector<int> shape = {1, std::stoi(argv[4]), std::stoi(argv[5]), std::stoi(argv[6])};

  paddle_infer::Config config(argv[1]);
  paddle_infer::services::PredictorPool pool(config, pictures);

  std::ifstream file(argv[2], std::ios::binary);
  std::vector<std::future<std::vector<float>>> results;
  for (int picture = 0; picture < pictures; ++picture) {
    std::vector<float> pixels(static_cast<size_t>(shape[1]) * shape[2] * shape[3]);
    if (!file.read(reinterpret_cast<char*>(pixels.data()), pixels.size() * sizeof(float))) {
      throw std::runtime_error("cannot read picture " + std::to_string(picture) + " from " + argv[2]);
    }
    results.push_back(std::async(std::launch::async, Scores, pool.Retrieve(picture), std::move(pixels), shape));
  }
  for (auto& result : results) {
    const std::vector<float> scores = result.get();
    const auto best = std::max_element(scores.begin(), scores.end());
    std::cout << best - scores.begin() << ' ' << *best << '\n';
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
