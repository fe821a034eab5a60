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
  *result = memory;
  *start = memory->pages.start;
  return DOCCC_OK;
}

void destroy_state_memory(StateMemory* memory) {
  memory->pages.release();
  free(memory);
}

int write_state_memory(StateMemory* memory, size_t offset, const void* from, size_t bytes) {
  if (from) {
    memcpy(memory->pages.start + offset, from, bytes);
  } else {
    memset(memory->pages.start + offset, 0, bytes);
  }
  return DOCCC_OK;
}

int read_state_memory(StateMemory* memory, size_t offset, void* to, size_t bytes) {
  memcpy(to, memory->pages.start + offset, bytes);
  return DOCCC_OK;
}

int copy_state_memory(StateMemory* to, StateMemory* from, size_t bytes) {
  memcpy(to->pages.start, from->pages.start, bytes);
  return DOCCC_OK;
}

}  // namespace doccc
