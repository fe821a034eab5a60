// The stand-in's tensor maps. It refuses what cuda.h forbids, and also the modes that it does not emulate.
#include "api.h"

using namespace emulator;

namespace {

struct Format {
  CUtensorMapDataType type;
  CUtensorMapInterleave interleave;
  CUtensorMapSwizzle swizzle;
  CUtensorMapFloatOOBfill fill;
};

CUresult describe_tensor(TensorMap& map, const Format& format, cuuint32_t rank, void* data,
                         const cuuint64_t* sizes, const cuuint64_t* strides, const cuuint32_t* steps,
                         cuuint32_t row_elements) {
  REQUIRE(settings.capability >= 90);
  REQUIRE(format.interleave == CU_TENSOR_MAP_INTERLEAVE_NONE &&
          format.fill == CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  REQUIRE(format.swizzle >= CU_TENSOR_MAP_SWIZZLE_32B && format.swizzle <= CU_TENSOR_MAP_SWIZZLE_128B);
  map.rounds_to_tf32 = format.type == CU_TENSOR_MAP_DATA_TYPE_TFLOAT32;
  const bool narrow =
      format.type == CU_TENSOR_MAP_DATA_TYPE_FLOAT16 || format.type == CU_TENSOR_MAP_DATA_TYPE_BFLOAT16;
  const bool bytes = format.type == CU_TENSOR_MAP_DATA_TYPE_UINT8;
  REQUIRE(bytes || narrow || map.rounds_to_tf32);
  map.element_bytes = bytes ? 1 : narrow ? 2 : 4;
  map.swizzle_bytes = 16 << format.swizzle;
  REQUIRE(row_elements * map.element_bytes == map.swizzle_bytes);
  map.box[0] = row_elements;

  const auto address = reinterpret_cast<CUdeviceptr>(data);
  REQUIRE(address % 16 == 0 && is_on_device(address, 1));
  map.data = static_cast<const char*>(data);
  REQUIRE(rank >= 1 && rank <= 5);
  map.rank = rank;
  for (cuuint32_t axis = 0; axis < rank; ++axis) {
    REQUIRE(sizes[axis] >= 1 && sizes[axis] <= cuuint64_t(1) << 32);
    REQUIRE(steps[axis] >= 1 && steps[axis] <= 8);
    map.last[axis] = sizes[axis] - 1;
    map.steps[axis] = steps[axis];
    if (axis == 0) continue;
    const cuuint64_t stride_bytes = strides[axis - 1];
    REQUIRE(stride_bytes % 16 == 0 && stride_bytes < cuuint64_t(1) << 40);
    map.stride_bytes[axis] = stride_bytes;
  }
  return CUDA_SUCCESS;
}

CUresult start_map(CUtensorMap* result, TensorMap*& map, uint32_t kind) {
  REQUIRE(reinterpret_cast<uintptr_t>(result) % 64 == 0);
  map = static_cast<TensorMap*>(memset(result, 0, sizeof *result));
  map->kind = kind;
  return CUDA_SUCCESS;
}

}  // namespace

CUresult cuTensorMapEncodeTiled(CUtensorMap* result, CUtensorMapDataType type, cuuint32_t rank, void* data,
                                const cuuint64_t* sizes, const cuuint64_t* strides, const cuuint32_t* box,
                                const cuuint32_t* steps, CUtensorMapInterleave interleave,
                                CUtensorMapSwizzle swizzle, CUtensorMapL2promotion,
                                CUtensorMapFloatOOBfill fill) {
  ENTER_WITH_CONTEXT();
  TensorMap* map;
  TRY(start_map(result, map, TensorMap::kBoxes));
  TRY(describe_tensor(*map, {type, interleave, swizzle, fill}, rank, data, sizes, strides, steps, box[0]));
  for (cuuint32_t axis = 0; axis < rank; ++axis) {
    REQUIRE(box[axis] >= 1 && box[axis] <= 256);
    map->box[axis] = box[axis];
  }
  return CUDA_SUCCESS;
}

CUresult cuTensorMapEncodeIm2col(CUtensorMap* result, CUtensorMapDataType type, cuuint32_t rank, void* data,
                                 const cuuint64_t* sizes, const cuuint64_t* strides, const int* lower,
                                 const int* upper, cuuint32_t channels, cuuint32_t pixels,
                                 const cuuint32_t* steps, CUtensorMapInterleave interleave,
                                 CUtensorMapSwizzle swizzle, CUtensorMapL2promotion,
                                 CUtensorMapFloatOOBfill fill) {
  ENTER_WITH_CONTEXT();
  TensorMap* map;
  TRY(start_map(result, map, TensorMap::kWindows));
  REQUIRE(rank == 4 && pixels >= 1 && pixels <= 1024);
  TRY(describe_tensor(*map, {type, interleave, swizzle, fill}, rank, data, sizes, strides, steps, channels));
  map->box[1] = pixels;
  for (int axis = 0; axis < 2; ++axis) {
    REQUIRE(lower[axis] >= -128 && lower[axis] <= 127 && upper[axis] >= -128 && upper[axis] <= 127);
    REQUIRE(int64_t(sizes[axis + 1]) + upper[axis] - lower[axis] > 0);
    map->lower[axis] = lower[axis];
    map->upper[axis] = upper[axis];
  }
  return CUDA_SUCCESS;
}
