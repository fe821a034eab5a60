// The CPU's engine. It is the same for every model, and is built for the plainest CPU so that it can
// refuse one that lacks the kernels' instructions.
#pragma once

#include <stdlib.h>

#include "doccc/cpu/state_memory.h"
#include "doccc/cpu/thread_pool.h"
#include "doccc/engine.h"

namespace doccc {

struct Engine {
  int arch;  // which of each function's plans runs
  int threads;
  ArenaLayout* layouts;  // for each function
  Pages arena;           // the functions take turns in it
  size_t arena_bytes;
  Pages scratch;
  size_t scratch_bytes;  // enough for every function, since the pool's threads keep theirs
  void** arguments;  // a job's arguments, and then their places
  int* fault_words;
};

namespace {

ThreadPool thread_pool;

int engine_count;  // changes under the thread pool's lock

pthread_once_t fork_handlers = PTHREAD_ONCE_INIT;

void register_fork_handlers() {
  const auto before = [] { thread_pool.lock(); };
  const auto in_parent = [] { thread_pool.unlock(); };
  const auto in_child = [] {
    thread_pool.reset_after_fork();
    thread_pool.unlock();
  };
  pthread_atfork(before, in_parent, in_child);
}

void register_engine() {
  pthread_once(&fork_handlers, register_fork_handlers);
  thread_pool.lock();
  ++engine_count;
  thread_pool.unlock();
}

const Plan& plan_of(const Engine& engine, int function) { return model.functions[function].plans[engine.arch]; }

void free_engine(Engine* engine) {
  for (int i = 0; engine->layouts && i < model.function_count; ++i) engine->layouts[i].close();
  free(engine->layouts);
  engine->arena.release();
  engine->scratch.release();
  free(engine->arguments);
  free(engine->fault_words);
  free(engine);
}

int refuse_workspace(size_t bytes) {
  return fail(DOCCC_OUT_OF_MEMORY, "no memory is left for %zu bytes of workspace", bytes);
}

// Makes the arena large enough for a function's present layout. It never shrinks.
int make_room(Engine& engine, int function) {
  const size_t needed = engine.layouts[function].bytes;
  if (engine.arena.start && needed <= engine.arena_bytes) return DOCCC_OK;
  const size_t bytes = grown_bytes(engine.arena_bytes, needed, plan_of(engine, function).arena.most_bytes);
  engine.arena.release();
  engine.arena_bytes = 0;
  if (!engine.arena.allocate(bytes)) return refuse_workspace(bytes);
  engine.arena_bytes = bytes;
  return DOCCC_OK;
}

// Allocates what the most demanding function needs. Where sizes are open, the arena grows with the calls.
int open(Engine& engine) {
  engine.layouts = static_cast<ArenaLayout*>(calloc(model.function_count, sizeof(ArenaLayout)));
  engine.fault_words = static_cast<int*>(calloc(model.most_checks + 1, sizeof(int)));
  bool is_open = engine.layouts && engine.fault_words;
  int argument_count = 0;
  for (int i = 0; is_open && i < model.function_count; ++i) {
    const Plan& plan = plan_of(engine, i);
    if (plan.argument_count > argument_count) argument_count = plan.argument_count;
    if (plan.scratch_bytes > engine.scratch_bytes) engine.scratch_bytes = plan.scratch_bytes;
    is_open = engine.layouts[i].open(plan.arena);
  }
  engine.arguments = static_cast<void**>(calloc(2 * argument_count + 1, sizeof(void*)));
  if (!(is_open && engine.arguments && engine.scratch.allocate(engine.scratch_bytes))) {
    return refuse_workspace(engine.scratch_bytes);
  }
  for (int i = 0; i < model.function_count; ++i) {
    if (const int status = make_room(engine, i)) return status;
  }
  return DOCCC_OK;
}

void* address_of(Place place, const Engine& engine, const Call& call) {
  switch (place.home) {
    case Place::input: return const_cast<void*>(call.inputs[place.offset]);
    case Place::output: return call.outputs[place.offset];
    case Place::weights: return const_cast<unsigned char*>(model.weights) + place.offset;
    default: return engine.arena.start + engine.layouts[call.function].starts[place.offset];
  }
}

// A value whose bits are all set is a NaN in every float format.
void fill_with_nans(const Call& call) {
  for (int i = 0; i < model.functions[call.function].output_count; ++i) {
    if (holds_floats(call, i) && call.output_bytes[i] > 0) memset(call.outputs[i], 0xFF, call.output_bytes[i]);
  }
}

int run_model(Engine& engine, const Call& call, double* seconds, int last_region = INT32_MAX) {
  const Plan& plan = plan_of(engine, call.function);
  ArenaLayout& layout = engine.layouts[call.function];
  layout.follow(plan.arena, call.dims);
  if (const int status = make_room(engine, call.function)) return status;
  void** const places = engine.arguments + plan.argument_count;
  for (int i = 0; i < plan.argument_count; ++i) {
    engine.arguments[i] = places[i] = address_of(plan.arguments[i], engine, call);
  }
  const Cursor first = Cursor::at_start(plan.flow, call.dims);
  Job job{plan.launches, first,   places,      engine.arguments,   engine.arena.start,
          layout.starts, seconds, last_region, engine.fault_words, call.interruption};
  job.start();

  // The bits of a result must not depend on which thread computed it.
  const uint64_t callers_mode = float_mode();
  set_float_mode(kStandardFloatMode);
  const bool has_run = thread_pool.run(job, engine.threads, engine.scratch.start, engine.scratch_bytes);
  set_float_mode(callers_mode);
  if (!has_run) return fail(DOCCC_OUT_OF_MEMORY, "cannot start %d threads; ask for fewer", engine.threads);
  if (job.is_cancelled) return report_cancelled();
  if (job.fault) fill_with_nans(call);
  return report_fault(job.fault);
}

}  // namespace

int create_engine(Engine** result, const doccc_options& options) {
  int arch = 0;
  while (!supports(model.functions[0].plans[arch].level)) {
    if (++arch == model.arch_count) {
      return fail(DOCCC_UNSUPPORTED_DEVICE,
                  "this CPU lacks the instructions of %s; compile the model again for it", model.archs);
    }
  }
  auto engine = static_cast<Engine*>(calloc(1, sizeof(Engine)));
  if (!engine) return fail(DOCCC_OUT_OF_MEMORY, "no memory is left for a context");
  const int threads = options.threads > 0 ? options.threads : usable_cores();
  engine->arch = arch;
  engine->threads = threads < ThreadPool::kMostThreads ? threads : ThreadPool::kMostThreads;
  if (const int status = open(*engine)) {
    free_engine(engine);
    return status;
  }
  register_engine();
  *result = engine;
  return DOCCC_OK;
}

int run_engine(Engine* engine, const Call& call) { return run_model(*engine, call, nullptr); }

int synchronize_engine(Engine*) { return DOCCC_OK; }

void destroy_engine(Engine* engine) {
  free_engine(engine);
  thread_pool.lock();
  if (--engine_count == 0) thread_pool.join();
  thread_pool.unlock();
}

// Regions are timed within whole runs, so that each finds the caches as it would in use. The least time
// counts.
int time_regions(Engine* engine, const Call& call, int repeats, double* seconds) {
  const int region_count = model.functions[call.function].region_count;
  auto times = static_cast<double*>(calloc(region_count + 1, sizeof(double)));
  if (!times) return fail(DOCCC_OUT_OF_MEMORY, "no memory is left for the timings");
  int status = DOCCC_OK;
  for (int repeat = 0; repeat < repeats && status == DOCCC_OK; ++repeat) {
    status = run_model(*engine, call, times);
    for (int region = 0; region < region_count; ++region) {
      if (repeat == 0 || times[region] < seconds[region]) seconds[region] = times[region];
      times[region] = 0;
    }
  }
  free(times);
  return status;
}

int peek_engine(Engine* engine, const Call& call, const Peek& peek) {
  if (int status = run_model(*engine, call, nullptr, peek.region)) return status;
  if (peek.bytes == 0) return DOCCC_OK;
  const size_t slot = peek.slots[engine->arch];
  memcpy(peek.data, engine->arena.start + engine->layouts[call.function].starts[slot], peek.bytes);
  return DOCCC_OK;
}

}  // namespace doccc
