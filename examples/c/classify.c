// Prints the best class for each picture in a batch, through Paddle's C interface.
//
//     classify MODEL_FOLDER PIXELS N C H W
//
// PIXELS is a file of N x C x H x W raw floats, already normalised for the model.
#include <stdio.h>
#include <stdlib.h>

#include "pd_inference_api.h"

static void print_best(PD_Tensor* output, int32_t pictures) {
  PD_PlaceType place;
  int32_t size;
  const float* scores = PD_TensorDataFloat(output, &place, &size);
  for (int32_t picture = 0; scores && picture < pictures; ++picture) {
    const int32_t classes = size / pictures;
    const float* row = scores + picture * classes;
    int32_t best = 0;
    for (int32_t i = 1; i < classes; ++i) best = row[i] > row[best] ? i : best;
    printf("%d %f\n", best, row[best]);
  }
}

static int classify(PD_Predictor* predictor, FILE* file, int32_t shape[4]) {
  PD_OneDimArrayCstr* input_names = PD_PredictorGetInputNames(predictor);
  PD_OneDimArrayCstr* output_names = PD_PredictorGetOutputNames(predictor);
  PD_Tensor* input = PD_PredictorGetInputHandle(predictor, input_names->data[0]);
  PD_Tensor* output = PD_PredictorGetOutputHandle(predictor, output_names->data[0]);

  PD_TensorReshape(input, 4, shape);
  float* pixels = PD_TensorMutableDataFloat(input, PD_PLACE_CPU);
  const size_t count = (size_t)shape[0] * shape[1] * shape[2] * shape[3];
  const int is_short = pixels && fread(pixels, sizeof(float), count, file) != count;
  if (is_short) {
    fprintf(stderr, "the file holds fewer than %zu floats\n", count);
  } else if (PD_PredictorRun(predictor)) {
    print_best(output, shape[0]);
  }

  PD_TensorDestroy(output);
  PD_TensorDestroy(input);
  PD_OneDimArrayCstrDestroy(output_names);
  PD_OneDimArrayCstrDestroy(input_names);
  // The library has printed its own error, if there was one.
  return is_short || scull_last_error() != NULL;
}

int main(int argc, char** argv) {
  if (argc != 7) {
    fprintf(stderr, "usage: %s MODEL_FOLDER PIXELS N C H W\n", argv[0]);
    return 2;
  }
  int32_t shape[4] = {atoi(argv[3]), atoi(argv[4]), atoi(argv[5]), atoi(argv[6])};
  FILE* file = fopen(argv[2], "rb");
  if (!file) {
    perror(argv[2]);
    return 1;
  }

  PD_Config* config = PD_ConfigCreate();
  PD_ConfigSetModelDir(config, argv[1]);
  PD_ConfigSetCpuMathLibraryNumThreads(config, 2);
  PD_Predictor* predictor = PD_PredictorCreate(config);  // Takes the config.
  const int status = predictor ? classify(predictor, file, shape) : 1;

  PD_PredictorDestroy(predictor);
  fclose(file);
  return status;
}
