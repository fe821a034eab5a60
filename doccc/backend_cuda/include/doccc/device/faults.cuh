// The last kernel of a model that can fault.
//
// A call returns before its kernels have run, and the caller's own graph runs with no call at all, so a
// status comes too late to keep a wrong result from being used. After a fault this kernel fills the float
// outputs with NaNs, reports the fault to the host, and clears the fault words for the next run. It is a
// single warp, which reads all the words before it clears any.
#pragma once

#include "doccc/constants.h"
#include "doccc/device/primitives.cuh"
#include "doccc/fault_kernel.h"

namespace doccc::faults {

constexpr int kLanes = kFaultKernelThreads;

// The first word that is set, or `count` if none is. Later faults may only be effects of the first.
DOCCC_INLINE int first_set(const volatile int* words, int count) {
  int first = count;
  for (int word = thread_index(); word < count; word += kLanes) {
    if (words[word] != 0 && word < first) first = word;
  }
  for (int mask = kLanes / 2; mask > 0; mask /= 2) {
    const int other = int(shuffle_xor(uint32_t(first), mask));
    if (other < first) first = other;
  }
  return first;
}

// A value whose bits are all set is a NaN in every float format.
DOCCC_INLINE void fill_with_nans(const FaultArguments::Output& output) {
  struct alignas(16) Vector {
    int64_t low, high;
  };
  const size_t vectors = output.bytes / sizeof(Vector);
  for (size_t at = thread_index(); at < vectors; at += kLanes) {
    reinterpret_cast<Vector*>(output.start)[at] = {-1, -1};
  }
  const size_t last = vectors * sizeof(Vector) + thread_index();
  if (last < output.bytes) output.start[last] = char(-1);
}

DOCCC_INLINE void report_and_clear(const FaultArguments& arguments, int first) {
  volatile int* const report = arguments.report;
  for (int word = thread_index(); word < arguments.word_count; word += kLanes) {
    if (word == first && *report == 0) *report = DOCCC_FAULT_AT(arguments.words[word], word);
    arguments.words[word] = 0;
  }
}

}  // namespace doccc::faults

DOCCC_KERNEL(doccc_faults, doccc::FaultArguments, doccc::faults::kLanes, 1) {
  doccc::wait_for_previous_kernel();
  const int first = doccc::faults::first_set(arguments.words, arguments.word_count);
  if (first == arguments.word_count) return;
  for (int i = 0; i < arguments.output_count; ++i) doccc::faults::fill_with_nans(arguments.outputs[i]);
  if (arguments.report) doccc::faults::report_and_clear(arguments, first);
}
