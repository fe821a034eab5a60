// The contract between the C ABI, which is the same for every target, and a back end's engine.
//
// An engine's functions return a doccc_status, through `fail` unless it is DOCCC_OK. They never abort,
// throw or print, and they use nothing that needs the C++ runtime library (`new`, guarded statics).
#pragma once

#include "doccc/abi.h"
#include "doccc/fault.h"
#include "doccc/interruption.h"

namespace doccc {

// The state of one context, defined by the back end. It is given one call at a time.
struct Engine;

// The block that holds one state's tensors, defined by the back end. It may outlive its engine.
struct StateMemory;

// Where one tensor lies in the block.
struct StateSlot {
  size_t offset;
  size_t bytes;
  const unsigned char* initial;  // null for zeros
  bool grows;                    // it starts empty, so its elements need no first value
  size_t runs;                   // a cache is this many equal parts, and each is filled from its start
  size_t step;                   // the bytes by which each of them grows for one more of its length
};

// What a block of `bytes` holds: `count` tensors, of which the caches are filled up to their `lengths`.
struct StateContents {
  size_t bytes;
  int count;
  const StateSlot* slots;
  const int64_t* lengths;
};

// One call, already checked: dimensions are within their ranges, no output overlaps another buffer, and
// each buffer that has any bytes is not null and is aligned to its element type (and maybe no further).
struct Call {
  int function;  // its position among the library's
  // The caller's, then the function's state tensors, which are on the device, and then any seed, on the host.
  const void* const* inputs;
  void* const* outputs;
  int64_t* dims;  // the signature's dimensions, and then the inner ones, which the engine sets
  const size_t* input_bytes;
  const size_t* output_bytes;  // the room in each, where the data decide its size
  void* stream;
  bool host_memory;  // the engine copies to and from the device, waits, and reports any fault
  Interruption* interruption;
  StateMemory* state;  // null if the function uses none
  bool has_caches;     // so that the state gives some of the dimensions
  bool draws_anew;     // its seed is not the caller's, and must serve no other call
};

// A part of the arena to copy out, once the regions up to and including `region` have run.
struct Peek {
  int64_t region;       // one that comes before any loop or branch
  const size_t* slots;  // for each of the library's architectures
  size_t bytes;
  void* data;  // on the host
};

// Provided by the ABI.

// Records this thread's error message, and returns `status`.
int fail(int status, const char* format, ...) __attribute__((format(printf, 2, 3)));

// Turns a DOCCC_FAULT_AT into a status, and a message that starts with `when`. Zero gives DOCCC_OK.
int report_fault(int fault, const char* when = "");

// The status of a call that its interruption has ended.
int report_cancelled();

// Whether a fault fills this output with NaNs.
bool holds_floats(const Call& call, int output);

enum class InputRole { read, written, state, seed };
InputRole role_of(const Call& call, int input);

// How much of an output is filled, once the engine has set the inner dimensions.
size_t filled_bytes(const Call& call, int output);

// Provided by the back end.

// `options.threads` already reflects DOCCC_NUM_THREADS, so 0 means every core. On failure nothing is kept.
int create_engine(Engine** engine, const doccc_options& options);
int run_engine(Engine* engine, const Call& call);
int synchronize_engine(Engine* engine);

// The library may be unloaded after its last engine is destroyed, so no thread of its own may outlive that.
void destroy_engine(Engine* engine);

// Writes the seconds that each region takes in one call, over all its runs, in the order of the report.
int time_regions(Engine* engine, const Call& call, int repeats, double* seconds);

int peek_engine(Engine* engine, const Call& call, const Peek& peek);

// The three that copy come after the calls that were made on a state, and wait. A null `from` means zeros.
int create_state_memory(Engine* engine, size_t bytes, StateMemory** memory, char** start);
int write_state_memory(StateMemory* memory, size_t offset, const void* from, size_t bytes);
int read_state_memory(StateMemory* memory, size_t offset, void* to, size_t bytes);
int copy_state_memory(StateMemory* to, StateMemory* from, const StateContents& contents);
void destroy_state_memory(StateMemory* memory);

}  // namespace doccc
