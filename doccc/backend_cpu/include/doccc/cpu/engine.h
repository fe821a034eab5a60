// The CPU's engine. It is the same for every model, and is built for the plainest CPU so that it can
// refuse one that lacks the kernels' instructions.
#pragma once

#include <stdlib.h>

#include "doccc/cpu/team.h"
#include "doccc/engine.h"

namespace doccc {

struct Engine {
  const Plan* plan;
  int threads;
  Pages arena;
  Pages scratch;
  void** arguments;
};

namespace {

Team team;

// These change under the team's lock.
int engine_count;
Pages weights;

pthread_once_t fork_handlers = PTHREAD_ONCE_INIT;

void register_fork_handlers() {
  pthread_atfork([] { team.lock(); }, [] { team.unlock(); }, [] { team.forget_threads(), team.unlock(); });
}

// The file's pages are small, and streaming large weights through them misses the TLB all the time. So they
// are copied to huge pages, and given back piece by piece.
bool load_weights() {
  constexpr size_t piece = 8 << 20;
  auto source = const_cast<unsigned char*>(model.weights);
  if (model.weight_bytes < piece || getenv("NOHUGE")) {
    weights.start = reinterpret_cast<char*>(source);
    return true;
  }
  if (!weights.allocate(model.weight_bytes)) return false;
  for (size_t done = 0; done < model.weight_bytes; done += piece) {
    const size_t bytes = model.weight_bytes - done < piece ? model.weight_bytes - done : piece;
    memcpy(weights.start + done, source + done, bytes);
    if (bytes == piece) madvise(source + done, bytes, MADV_DONTNEED);
  }
  return true;
}

bool enrol() {
  pthread_once(&fork_handlers, register_fork_handlers);
  team.lock();
  const bool is_loaded = engine_count > 0 || load_weights();
  engine_count += is_loaded;
  team.unlock();
  return is_loaded;
}

void free_engine(Engine* engine) {
  engine->arena.release();
  engine->scratch.release();
  free(engine->arguments);
  free(engine);
}

void* address_of(Place place, const Engine& engine, const Call& call) {
  switch (place.home) {
    case Place::input: return const_cast<void*>(call.inputs[place.offset]);
    case Place::output: return call.outputs[place.offset];
    case Place::weights: return weights.start + place.offset;
    default: return engine.arena.start + place.offset;
  }
}

int run_model(Engine& engine, const Call& call, double* finish_times) {
  const Plan& plan = *engine.plan;
  for (int i = 0; i < plan.argument_count; ++i)
    engine.arguments[i] = address_of(plan.arguments[i], engine, call);
  Job job{plan.launches, plan.launches + plan.launch_count, engine.arguments, call.dims, finish_times, 0};

  // The bits of a result must not depend on which thread computed it.
  const uint64_t callers_mode = float_mode();
  set_float_mode(kStandardFloatMode);
  const bool has_run = team.run(job, engine.threads, engine.scratch.start, plan.scratch_bytes);
  set_float_mode(callers_mode);
  if (!has_run) return fail(DOCCC_OUT_OF_MEMORY, "cannot start %d threads; ask for fewer", engine.threads);
  return report_fault(job.fault);
}

}  // namespace

int create_engine(Engine** result, const doccc_options& options) {
  const Plan* plan = model.plans;
  while (!supports(plan->level)) {
    if (++plan == model.plans + model.plan_count) {
      return fail(DOCCC_UNSUPPORTED_DEVICE,
                  "this CPU lacks the instructions of %s; compile the model again for it", model.archs);
    }
  }
  auto engine = static_cast<Engine*>(calloc(1, sizeof(Engine)));
  if (!engine) return fail(DOCCC_OUT_OF_MEMORY, "no memory is left for a context");
  const int threads = options.threads > 0 ? options.threads : usable_cores();
  engine->plan = plan;
  engine->threads = threads < Team::kMostThreads ? threads : Team::kMostThreads;
  engine->arguments = static_cast<void**>(calloc(plan->argument_count + 1, sizeof(void*)));
  if (!engine->arguments || !engine->arena.allocate(plan->arena_bytes) ||
      !engine->scratch.allocate(plan->scratch_bytes) || !enrol()) {
    free_engine(engine);
    return fail(DOCCC_OUT_OF_MEMORY, "no memory is left for %zu bytes of workspace and %zu of weights",
                plan->arena_bytes + plan->scratch_bytes, model.weight_bytes);
  }
  *result = engine;
  return DOCCC_OK;
}

int run_engine(Engine* engine, const Call& call) { return run_model(*engine, call, nullptr); }

int synchronize_engine(Engine*) { return DOCCC_OK; }

void destroy_engine(Engine* engine) {
  free_engine(engine);
  team.lock();
  if (--engine_count == 0) {
    team.dismiss();
    weights.release();
  }
  team.unlock();
}

// Regions are timed within whole runs, so that each finds the caches as it would in use. The least time
// counts.
int time_regions(Engine* engine, const Call& call, int repeats, double* seconds) {
  const Plan& plan = *engine->plan;
  auto times = static_cast<double*>(calloc(plan.launch_count + 1, sizeof(double)));
  if (!times) return fail(DOCCC_OUT_OF_MEMORY, "no memory is left for the timings");
  for (int region = 0; region < model.region_count; ++region) seconds[region] = 0;
  int status = DOCCC_OK;
  for (int repeat = 0; repeat < repeats; ++repeat) {
    times[0] = now();
    if ((status = run_model(*engine, call, times + 1)) != DOCCC_OK) break;
    for (int first = 0, end = 0; first < plan.launch_count; first = end) {
      const int region = plan.launches[first].region;
      while (end < plan.launch_count && plan.launches[end].region == region) ++end;
      if (repeat == 0 || times[end] - times[first] < seconds[region])
        seconds[region] = times[end] - times[first];
    }
  }
  free(times);
  return status;
}

}  // namespace doccc
