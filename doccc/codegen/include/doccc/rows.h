// What the microkernels of sorts, scans and compactions are told of their operand, on both targets.
#pragma once

#include "doccc/index.h"

namespace doccc {

// The operand is [outer, length, inner] and the result [outer, count, inner]. Rows lie along the middle axis.
// Only a scan has an `inner` other than one, and a compaction has a single row.
struct Rows {
  int64_t outer, length, inner, count;
};

// One of several nearly equal parts of a row.
struct RowPart {
  int64_t start, end;

  static DOCCC_INLINE RowPart of(int64_t length, int64_t number, int64_t parts) {
    return {length * number / parts, length * (number + 1) / parts};
  }

  DOCCC_INLINE int64_t size() const { return end - start; }
};

}  // namespace doccc
