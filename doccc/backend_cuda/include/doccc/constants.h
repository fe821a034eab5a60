// The numbers on which the compiler, the kernels and the engine must agree. The compiler reads them from
// this file (constants.py), so each is a `constexpr int` with a plain decimal value.
#pragma once

namespace doccc {

constexpr int kHopper = 90;                 // its compute capability
constexpr int kHopperSharedBytes = 233472;  // 228 KiB in each multiprocessor
constexpr int kReservedSharedBytes = 1024;  // that the system takes for each resident block

// Each buffer that a kernel receives starts on such a multiple, which the widest loads and TMA both need.
constexpr int kBufferAlignment = 16;
// A shared tile's swizzle repeats after so many bytes, so each tile starts on such a multiple.
constexpr int kSharedTileAlignment = 1024;
constexpr int kBarrierBytes = 8;
// The floats after each row of a cluster's partial sums, which keep neighbouring rows in different banks.
constexpr int kClusterRowPadding = 16;

// The neighbouring elements that a thread of a scan loads at once, and the flags that one of a compaction
// does.
constexpr int kScanVector = 4;
constexpr int kCompactionVector = 16;

// The microkernel for quantized weights: see device/packed.cuh.
constexpr int kPackedStrip = 8;       // the columns whose weights lie together
constexpr int kPackedRun = 8;         // the neighbouring elements of a row that a lane takes
constexpr int kPackedSlab = 8;        // the rows that one instruction takes
constexpr int kPackedRowPadding = 4;  // keeps the lanes' rows of partial sums in different banks
// The room of a barrier, after which weights in shared memory start on the first bank.
constexpr int kPackedBarrierBytes = 128;

// With two, one chunk's copies and idle multiprocessors are hidden by the other's work. Each costs memory.
constexpr int kSideStreamCount = 2;
constexpr int kFaultKernelThreads = 32;  // one warp

// A kernel's role in its group: see device/dependent_launch.cuh.
constexpr int kAlone = 0;
constexpr int kLeads = 1;
constexpr int kFollows = 2;

}  // namespace doccc
