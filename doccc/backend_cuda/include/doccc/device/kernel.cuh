// What every emitted kernel may use. Kernels for sm_90a include warpgroup.cuh as well.
#pragma once

#include "doccc/device/atomic.cuh"
#include "doccc/device/bytes.cuh"
#include "doccc/device/dependent_launch.cuh"
#include "doccc/device/fma.cuh"
#include "doccc/device/math.cuh"
#include "doccc/device/mma.cuh"
#include "doccc/device/mma_f64.cuh"
#include "doccc/device/mma_split.cuh"
#include "doccc/device/packed.cuh"
#include "doccc/device/radix_sort.cuh"
#include "doccc/device/scan.cuh"
#include "doccc/divisor.h"
