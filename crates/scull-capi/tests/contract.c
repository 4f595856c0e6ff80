// The C interface's results, ownership and answers to misuse. tests/test_c_api.py builds it and gives it a model:
// y = 2x and same = x for x: f32[n, 2], and inputs i64, i32, u8, i8, f64 and bool, each with an equal `out_` output.
#include <stdlib.h>
#include <string.h>

#include "pd_config.h"
#include "pd_inference_api.h"
#include "pd_tensor.h"

#define CHECK(condition) \
  if (!(condition)) fprintf(stderr, "line %d: %s\n", __LINE__, #condition), exit(1)
#define FAILS(call, reason) \
  (void)(call);             \
  CHECK(scull_last_error() && strstr(scull_last_error(), reason))

// Paddle's values and layouts, which bindings in other languages repeat.
_Static_assert(sizeof(PD_Bool) == 1 && sizeof(PD_DataType) == 4 && sizeof(PD_PlaceType) == 4, "widths");
_Static_assert(PD_DATA_UNK == -1 && PD_DATA_INT32 == 1 && PD_DATA_INT64 == 2 && PD_DATA_INT8 == 4, "types");
_Static_assert(PD_PRECISION_INT8 == 1 && PD_PRECISION_HALF == 2 && PD_PLACE_CPU == 0 && PD_PLACE_XPU == 2, "others");
_Static_assert(offsetof(PD_Cstr, size) == 0 && offsetof(PD_IOInfo, dtype) == 2 * sizeof(void*), "layouts");

static const char* model;

static __pd_give PD_Config* configure(void) {
  PD_Config* config = PD_ConfigCreate();
  PD_ConfigSetModel(config, model, "");
  return config;
}

#define TYPES(each) \
  each(Int64, int64_t, "i64") each(Int32, int32_t, "i32") each(Uint8, uint8_t, "u8") each(Int8, int8_t, "i8")

static PD_Tensor* pair(PD_Predictor* predictor, const char* name) {
  PD_Tensor* tensor = PD_PredictorGetInputHandle(predictor, name);
  PD_TensorReshape(tensor, 1, (int32_t[]){2});
  return tensor;
}

// Fills every input but x.
static PD_Predictor* prepare(PD_Predictor* predictor) {
  PD_Tensor* tensor;
#define FILL(Type, type, name)                       \
  tensor = pair(predictor, name);                    \
  PD_TensorCopyFromCpu##Type(tensor, (type[]){7, 100}); \
  PD_TensorDestroy(tensor);
  TYPES(FILL)
  scull_tensor_copy_from(tensor = pair(predictor, "f64"), SCULL_DATA_FLOAT64, (double[]){1, 2});
  PD_TensorDestroy(tensor);
  scull_tensor_copy_from(tensor = pair(predictor, "bool"), SCULL_DATA_BOOL, (uint8_t[]){0, 9});
  PD_TensorDestroy(tensor);
  CHECK(!scull_last_error());
  return predictor;
}

static void describes_the_model(void) {
  PD_Predictor* predictor = PD_PredictorCreate(configure());
  CHECK(PD_PredictorGetInputNum(predictor) == 7 && PD_PredictorGetOutputNum(predictor) == 8);
  PD_IOInfos* inputs = PD_PredictorGetInputInfos(predictor);
  PD_IOInfos* outputs = PD_PredictorGetOutputInfos(predictor);
  PD_IOInfo* x = inputs->io_info[0];
  CHECK(inputs->size == 7 && x->name->size == 2 && !strcmp(x->name->data, "x") && x->dtype == PD_DATA_FLOAT32);
  CHECK(x->shape->size == 2 && x->shape->data[0] == -1 && x->shape->data[1] == 2);
  CHECK(outputs->size == 8 && outputs->io_info[2]->dtype == PD_DATA_INT64);
  CHECK(!strncmp(PD_GetVersion(), "version: 3.", 11));
  PD_IOInfosDestroy(inputs);
  PD_IOInfosDestroy(outputs);
  PD_PredictorDestroy(predictor);
}

static void carries_each_type_and_lod(void) {
  PD_Predictor* predictor = prepare(PD_PredictorCreate(configure()));
  PD_Tensor *x = PD_PredictorGetInputHandle(predictor, "x"), *tensor;
  PD_TensorReshape(x, 2, (int32_t[]){0, 2});
  PD_TensorCopyFromCpuFloat(x, NULL);
  PD_OneDimArraySize level = {3, (size_t[]){0, 1, 4}};
  PD_TensorSetLod(x, &(PD_TwoDimArraySize){1, (PD_OneDimArraySize*[]){&level}});
  CHECK(PD_PredictorRun(predictor));
  PD_PlaceType place;
  int32_t size;
#define READ(Type, type, name)                                                                       \
  {                                                                                                  \
    type values[2];                                                                                  \
    PD_TensorCopyToCpu##Type(tensor = PD_PredictorGetOutputHandle(predictor, "out_" name), values);  \
    CHECK(values[0] == 7 && PD_TensorData##Type(tensor, &place, &size)[1] == 100 && size == 2);      \
    PD_TensorDestroy(tensor);                                                                        \
  }
  TYPES(READ)
  tensor = PD_PredictorGetOutputHandle(predictor, "out_bool");
  CHECK(PD_TensorGetDataType(tensor) == SCULL_DATA_BOOL && !strcmp(PD_TensorGetName(tensor), "out_bool"));
  CHECK(!memcmp(scull_tensor_data(tensor, SCULL_DATA_BOOL, &place, &size), "\0\1", 2) && place == PD_PLACE_CPU);
  PD_TwoDimArraySize* lod = PD_TensorGetLod(x);
  CHECK(lod->size == 1 && lod->data[0]->size == 3 && lod->data[0]->data[2] == 4);
  PD_TwoDimArraySizeDestroy(lod);
  PD_TensorDestroy(tensor);
  PD_TensorDestroy(x);
  PD_PredictorDestroy(predictor);
}

static void keeps_the_addresses_it_has_given(void) {
  PD_Predictor* original = PD_PredictorCreate(configure());
  PD_Predictor* predictor = prepare(PD_PredictorClone(original));
  FAILS(PD_PredictorRun(original), "input 'x': it has no shape");
  PD_PredictorDestroy(original);
  PD_Tensor* x = PD_PredictorGetInputHandle(predictor, "x");
  PD_Tensor* y = PD_PredictorGetOutputHandle(predictor, "y");
  PD_Tensor* same = PD_PredictorGetOutputHandle(predictor, "same");
  PD_TensorReshape(x, 2, (int32_t[]){2, 2});
  float *in = PD_TensorMutableDataFloat(x, PD_PLACE_CPU), copy[4];
  memcpy(in, (float[]){1, 2, 3, 4}, sizeof copy);
  CHECK(PD_PredictorRun(predictor));
  PD_PlaceType place;
  int32_t size;
  float* out = PD_TensorDataFloat(y, &place, &size);
  CHECK(size == 4 && out[3] == 8);

  in[0] = 10;
  PD_TensorCopyToCpuFloat(same, copy);
  CHECK(copy[0] == 1);
  CHECK(PD_PredictorTryShrinkMemory(predictor) == 0);
  PD_TensorReshape(x, 2, (int32_t[]){1, 2});
  CHECK(PD_PredictorRun(predictor) && out[0] == 20 && PD_TensorMutableDataFloat(x, PD_PLACE_CPU) == in);
  CHECK(PD_TensorDataFloat(y, &place, &size) == out && size == 2);

  PD_PredictorDestroy(predictor);
  PD_OneDimArrayInt32* shape = PD_TensorGetShape(y);
  CHECK(shape->size == 2 && shape->data[0] == 1 && out[1] == 4);
  PD_OneDimArrayInt32Destroy(shape);
  PD_TensorDestroy(x);
  PD_TensorDestroy(y);
  PD_TensorDestroy(same);
}

static void never_runs_on_stale_data(void) {
  PD_Predictor* predictor = prepare(PD_PredictorCreate(configure()));
  PD_Tensor* x = PD_PredictorGetInputHandle(predictor, "x");
  PD_Tensor* y = PD_PredictorGetOutputHandle(predictor, "y");
  float values[6] = {0};
  FAILS(PD_PredictorGetInputHandle(predictor, "y"), "no input 'y': it has 'x', 'i64'");
  FAILS(PD_PredictorGetOutputHandle(predictor, NULL), "the name is null");
  FAILS(PD_TensorCopyToCpuFloat(y, values), "output 'y': it has no data");
  FAILS(PD_TensorCopyFromCpuFloat(x, values), "reshape it first");
  PD_TensorReshape(x, 2, (int32_t[]){1, 2});
  FAILS(PD_PredictorRun(predictor), "input 'x': it has no data");
  PD_TensorCopyFromCpuFloat(x, values);
  CHECK(PD_PredictorRun(predictor) && !scull_last_error());
  FAILS(PD_TensorCopyToCpuInt64(y, (int64_t[2]){0}), "it holds f32, not i64");
  FAILS(PD_TensorCopyToCpuFloat(y, NULL), "null");
  FAILS(PD_TensorDataFloat(y, NULL, NULL), "null");
  FAILS(PD_TensorReshape(y, 0, NULL), "can only be read");

  FAILS(PD_TensorCopyFromCpuFloat(x, NULL), "the data is null");
  FAILS(PD_PredictorRun(predictor), "the data is null");
  FAILS(PD_TensorCopyToCpuFloat(y, values), "its last run failed");
  FAILS(PD_TensorMutableDataFloat(x, PD_PLACE_GPU), "not on a GPU");
  FAILS(PD_TensorReshape(x, 2, NULL), "the shape is null");
  FAILS(PD_TensorReshape(x, 2, (int32_t[]){-1, 2}), "negative");
  FAILS(PD_TensorCopyFromCpuFloat(x, values), "negative");
  FAILS(PD_TensorReshape(x, 3, (int32_t[]){INT32_MAX, INT32_MAX, INT32_MAX}), "too large");
  PD_TensorReshape(x, 2, (int32_t[]){1, 2});
  PD_TensorCopyFromCpuInt32(x, (int32_t[2]){0});
  FAILS(PD_PredictorRun(predictor), "i32");
  PD_TensorCopyFromCpuFloat(x, values);
  FAILS(PD_TensorReshape(x, 1, NULL), "the shape is null");
  FAILS(PD_TensorCopyFromCpuFloat(x, values), "the shape is null");
  PD_TensorReshape(x, 2, (int32_t[]){1, 2});
  PD_TensorCopyFromCpuFloat(x, values);
  PD_TensorReshape(x, 2, (int32_t[]){3, 2});
  FAILS(PD_PredictorRun(predictor), "not filled again");
  PD_TensorCopyFromCpuFloat(x, values);
  CHECK(PD_PredictorRun(predictor));

  FAILS(PD_PredictorRun((PD_Predictor*)x), "is not a PD_Predictor");
  PD_TensorDestroy(x);
  PD_TensorDestroy(x);
  FAILS(PD_TensorGetName(x), "destroyed");
  PD_TensorDestroy(y);
  PD_PredictorDestroy(predictor);
  CHECK(scull_last_error());
}

static void takes_the_config(void) {
  PD_Config* config = configure();
  PD_Predictor* predictor = PD_PredictorCreate(config);
  CHECK(!PD_ConfigIsValid(config) && !strcmp(PD_ConfigGetProgFile(config), model));
  FAILS(PD_PredictorCreate(config), "one predictor");
  PD_ConfigDestroy(config);
  CHECK(PD_PredictorGetInputNum(predictor) == 7);
  PD_PredictorDestroy(predictor);

  PD_PredictorDestroy(PD_PredictorCreate(config = configure()));
  FAILS(PD_ConfigUseGpu(config), "destroyed");
  FAILS(PD_PredictorCreate(config = PD_ConfigCreate()), "names no model");
  FAILS(PD_ConfigUseGpu(config), "destroyed");
}

static int summary_has(PD_Config* config, const char* text) {
  PD_Cstr* summary = PD_ConfigSummary(config);
  const int has = strstr(summary->data, text) != NULL;
  PD_CstrDestroy(summary);
  return has;
}

#define REFUSED(call, reason) \
  config = configure();       \
  FAILS(call, reason);        \
  FAILS(PD_PredictorCreate(config), reason)

static void maps_or_refuses_settings(void) {
  PD_Config* config = configure();
  CHECK(summary_has(config, "device: cpu\nprecision: f32\nthreads: 1") && PD_ConfigIrOptim(config));
  PD_ConfigEnableTensorRtEngine(config, 1 << 30, 1, 3, PD_PRECISION_HALF, FALSE, FALSE);
  CHECK(summary_has(config, "device: gpu:0\nprecision: f16"));
  PD_ConfigDisableGpu(config);
  CHECK(summary_has(config, "device: cpu\nprecision: f32"));
  CHECK(PD_ConfigTensorRtEngineEnabled(config) && PD_ConfigMkldnnEnabled(config));
  PD_ConfigEnableUseGpu(config, 500, 3, SCULL_PRECISION_BFLOAT16);
  PD_ConfigEnableTensorRtEngine(config, 1 << 30, 1, 3, PD_PRECISION_FLOAT32, FALSE, FALSE);
  CHECK(summary_has(config, "device: gpu:3\nprecision: bf16") && PD_ConfigMemoryPoolInitSizeMb(config) == 500);
  PD_ConfigDisableGpu(config);
  PD_ConfigEnableMkldnnInt8(config);
  CHECK(PD_ConfigMkldnnInt8Enabled(config));
  PD_ConfigEnableMkldnnBfloat16(config);
  PD_ConfigSetCpuMathLibraryNumThreads(config, 3);
  CHECK(summary_has(config, "device: cpu\nprecision: bf16\nthreads: 3"));
  PD_ConfigCollectShapeRangeInfo(config, "ranges");
  char* path = (char*)PD_ConfigShapeRangeInfoPath(config);
  CHECK(!strcmp(path, "ranges"));
  free(path);
  PD_Predictor* predictor = PD_PredictorCreate(config);
  CHECK(predictor);
  PD_PredictorDestroy(predictor);

  config = configure();
  PD_ConfigEnableXpu(config, 0, FALSE, FALSE, "", "int16", FALSE, FALSE);
  CHECK(PD_ConfigUseXpu(config) && summary_has(config, "device: gpu:0\nprecision: f32"));
  PD_ConfigDestroy(config);

  REFUSED(PD_ConfigEnableCustomDevice(config, "npu", 0, PD_PRECISION_FLOAT32), "custom");
  REFUSED(scull_config_set_context_option(config, "tf64", "1"), "unknown context option");
  REFUSED(scull_config_set_flag(config, "selected_gpus", "one"), "FLAGS_selected_gpus");
  REFUSED(PD_ConfigEnableTensorRtDla(config, 0), "DLA");
  REFUSED(PD_ConfigEnableUseGpu(config, 100, -1, PD_PRECISION_FLOAT32), "no GPU -1");
  REFUSED(PD_ConfigEnableUseGpu(config, 100, 0, 77), "unknown precision 77");
  REFUSED(PD_ConfigSetModel(config, NULL, NULL), "null");
  REFUSED(PD_ConfigSetModelBuffer(config, NULL, 5, NULL, 0), "null");
}

int main(int argc, char** argv) {
  CHECK(argc == 2);
  model = argv[1];
  describes_the_model();
  carries_each_type_and_lod();
  keeps_the_addresses_it_has_given();
  never_runs_on_stale_data();
  takes_the_config();
  maps_or_refuses_settings();
  puts("ok");
}
