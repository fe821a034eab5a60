// Launch's methods: they lay out a kernel's argument struct, and have the driver encode its tensor maps.
#pragma once

#include <string.h>

#include "doccc/divisor.h"
#include "doccc/host/driver.h"
#include "doccc/host/plan.h"

namespace doccc {

// Room for a member that is aligned to its size. Padding is zeroed, so equal arguments have equal bytes.
inline void* append(Launch& launch, size_t bytes) {
  const size_t start = (launch.size + bytes - 1) / bytes * bytes;
  if (start + bytes > sizeof launch.arguments) {
    launch.status = CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES;
    return nullptr;
  }
  memset(launch.arguments + launch.size, 0, start + bytes - launch.size);
  launch.size = start + bytes;
  return launch.arguments + start;
}

// A tensor in the driver's terms.
struct TensorDescription {
  static constexpr size_t kHighestRank = 5;

  explicit TensorDescription(const Tensor& tensor) : rank(tensor.sizes.size()) {
    const int element_bytes = tensor.element == Element::kTF32 ? 4 : tensor.element == Element::kByte ? 1 : 2;
    type = tensor.element == Element::kF16    ? CU_TENSOR_MAP_DATA_TYPE_FLOAT16
           : tensor.element == Element::kBF16 ? CU_TENSOR_MAP_DATA_TYPE_BFLOAT16
           : tensor.element == Element::kByte ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                                              : CU_TENSOR_MAP_DATA_TYPE_TFLOAT32;
    swizzle = tensor.row_bytes == 32   ? CU_TENSOR_MAP_SWIZZLE_32B
              : tensor.row_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                       : CU_TENSOR_MAP_SWIZZLE_128B;
    row_elements = tensor.row_bytes / element_bytes;
    valid =
        rank >= 2 && rank <= kHighestRank && tensor.strides.size() == rank && tensor.strides.begin()[0] == 1;
    span_bytes = element_bytes;
    for (size_t axis = 0; valid && axis < rank; ++axis) {
      sizes[axis] = tensor.sizes.begin()[axis];
      stride_bytes[axis] = tensor.strides.begin()[axis] * element_bytes;
      span_bytes += (sizes[axis] - 1) * stride_bytes[axis];
    }
  }

  cuuint32_t rank;
  bool valid;
  CUtensorMapDataType type;
  CUtensorMapSwizzle swizzle;
  cuuint32_t row_elements;
  cuuint64_t sizes[kHighestRank] = {};
  cuuint64_t stride_bytes[kHighestRank] = {};  // the driver takes all but the first
  cuuint64_t span_bytes;
};

// Bit 85 of a map promises that its tensor spans 128 KB or more, and drivers up to 13.1 set it for smaller
// ones too. Blackwell then reads past their ends; Hopper ignores the bit.
inline void correct_small_tensor(CUtensorMap& map, const TensorDescription& tensor) {
  if (driver.version <= 13010 && tensor.span_bytes < 128 * 1024)
    map.opaque[1] &= ~(cuuint64_t(1) << (85 - 64));
}

template <class Encode>
void append_map(Launch& launch, const Tensor& tensor, Encode encode) {
  auto* map = static_cast<CUtensorMap*>(append(launch, sizeof(CUtensorMap)));
  if (!map || launch.status) return;
  const TensorDescription description(tensor);
  launch.status = description.valid ? encode(map, description) : CUDA_ERROR_INVALID_VALUE;
  correct_small_tensor(*map, description);
}

void Launch::pointer(const void* address) {
  if (void* member = append(*this, sizeof address)) memcpy(member, &address, sizeof address);
}

void Launch::integer(int64_t value) {
  if (void* member = append(*this, sizeof value)) memcpy(member, &value, sizeof value);
}

void Launch::divisor(int64_t value) {
  const Divisor prepared = divisor_of(value);
  for (uint32_t part : {prepared.value, prepared.reciprocal, prepared.shift}) {
    if (void* member = append(*this, sizeof part)) memcpy(member, &part, sizeof part);
  }
}

void Launch::box_map(const Tensor& tensor) {
  append_map(*this, tensor, [&](CUtensorMap* map, const TensorDescription& t) {
    const cuuint32_t box[] = {t.row_elements, cuuint32_t(tensor.rows), 1, 1, 1};
    const cuuint32_t steps[] = {1, 1, 1, 1, 1};
    return driver.encode_boxes(map, t.type, t.rank, const_cast<char*>(tensor.data), t.sizes,
                               t.stride_bytes + 1, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, t.swizzle,
                               CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  });
}

void Launch::window_map(const Tensor& tensor, const Windows& windows) {
  append_map(*this, tensor, [&](CUtensorMap* map, const TensorDescription& t) {
    if (t.rank != 4) return CUDA_ERROR_INVALID_VALUE;
    const cuuint32_t steps[] = {1, cuuint32_t(windows.step[0]), cuuint32_t(windows.step[1]), 1};
    const int lower[] = {int(windows.lower[0]), int(windows.lower[1])};
    const int upper[] = {int(windows.upper[0]), int(windows.upper[1])};
    return driver.encode_windows(map, t.type, t.rank, const_cast<char*>(tensor.data), t.sizes,
                                 t.stride_bytes + 1, lower, upper, t.row_elements,
                                 tensor.rows, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, t.swizzle,
                                 CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  });
}

}  // namespace doccc
