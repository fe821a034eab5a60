// The memory of a state on the CPU. Its pages cost nothing until a cache grows into them.
#pragma once

#include <stdlib.h>
#include <string.h>

#include "doccc/cpu/system.h"
#include "doccc/engine.h"

namespace doccc {

struct StateMemory {
  Pages pages;
};

int create_state_memory(Engine*, size_t bytes, StateMemory** result, char** start) {
  auto memory = static_cast<StateMemory*>(calloc(1, sizeof(StateMemory)));
  if (!memory || !memory->pages.allocate(bytes)) {
    free(memory);
    return fail(DOCCC_OUT_OF_MEMORY, "no memory is left for %zu bytes of state", bytes);
  }
  // A cache grows in many places at once, so with huge pages its first token would touch all of it.
  madvise(memory->pages.mapping, memory->pages.mapped_bytes, MADV_NOHUGEPAGE);
  *result = memory;
  *start = memory->pages.start;
  return DOCCC_OK;
}

void destroy_state_memory(StateMemory* memory) {
  memory->pages.release();
  free(memory);
}

// Whole pages go back to the system, which gives zeros when they are next read. It refuses locked ones.
inline void clear(char* start, size_t bytes) {
  const size_t page = getpagesize();
  const size_t before = -reinterpret_cast<uintptr_t>(start) % page;
  const size_t whole = bytes > before ? (bytes - before) / page * page : 0;
  if (whole > 0 && madvise(start + before, whole, MADV_DONTNEED) == 0) {
    memset(start, 0, before);
    memset(start + before + whole, 0, bytes - before - whole);
  } else {
    memset(start, 0, bytes);
  }
}

int write_state_memory(StateMemory* memory, size_t offset, const void* from, size_t bytes) {
  if (from) {
    memcpy(memory->pages.start + offset, from, bytes);
  } else {
    clear(memory->pages.start + offset, bytes);
  }
  return DOCCC_OK;
}

int read_state_memory(StateMemory* memory, size_t offset, void* to, size_t bytes) {
  memcpy(to, memory->pages.start + offset, bytes);
  return DOCCC_OK;
}

int copy_state_memory(StateMemory* to, StateMemory* from, const StateContents& contents) {
  for (int tensor = 0; tensor < contents.count; ++tensor) {
    const StateSlot& slot = contents.slots[tensor];
    const size_t filled = slot.grows ? contents.lengths[tensor] * slot.step : slot.bytes;
    for (size_t run = 0; run < slot.runs; ++run) {
      const size_t offset = slot.offset + run * (slot.bytes / slot.runs);
      memcpy(to->pages.start + offset, from->pages.start + offset, filled);
    }
  }
  return DOCCC_OK;
}

}  // namespace doccc
