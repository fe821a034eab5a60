// The arguments of device/faults.cuh's kernel, which the engine launches.
#pragma once

#include <stddef.h>

namespace doccc {

struct FaultArguments {
  static constexpr int kMostOutputs = 64;  // a model with more takes several launches

  struct Output {
    char* start;
    size_t bytes;
  };

  int* words;   // the workspace's, with one for each of the library's checks
  int* report;  // host memory; null in all but the last launch, since those before must leave the words set
  int word_count;
  int output_count;
  Output outputs[kMostOutputs];
};

}  // namespace doccc
