// The engine of doccc/engine.h, over the generated `kLibrary`. One unit of each CUDA library includes this.
//
// A call like the last one costs five calls of the driver, of which only two do any work: the graph's launch,
// and the event that follows it.
#include "doccc/engine.h"

#include "doccc/host/graph_cache.h"
#include "doccc/host/reservations.h"
#include "doccc/host/state_memory.h"
#include "doccc/host/timing.h"

namespace doccc {

constexpr char kEarlierCall[] = "in an earlier call, ";

// What a context keeps for one of the library's functions.
struct Executor {
  Workspace workspace;
  GraphCache graphs;
};

struct Engine {
  SharedState* shared;
  Gpu* gpu;  // the shared state's
  bool overlap;
  CUstream private_stream;  // only ever captures
  CUevent last_call;
  bool has_run;
  unsigned long long last_stream;  // an id: handles are reused, and one stands for each thread's own stream
  Executor* executors;             // for each function
};

static const Plan& plan_of(const Engine& engine, const Call& call) { return *engine.gpu->code[call.function].plan; }

static bool overlap_is_wanted() {
  const char* setting = getenv("DOCCC_CUDA_OVERLAP");
  return !setting || strcmp(setting, "0") != 0;
}

static int open(Engine& engine, int ordinal) {
  DOCCC_TRY(allocate_zeros(engine.shared));
  retain(engine.shared);
  DOCCC_TRY(open(*engine.shared, ordinal));
  engine.gpu = engine.shared->gpu;
  // Later GPUs have dependent launch too, but it has not been run on them, and a flaw in it would be a race.
  engine.overlap = engine.gpu->capability == kHopper && overlap_is_wanted();
  ContextScope scope(engine.gpu->context);
  DOCCC_TRY(scope.status);
  RelaxedCapture relaxed;
  DOCCC_TRY(check(driver.create_stream(&engine.private_stream, CU_STREAM_NON_BLOCKING), "create a stream"));
  DOCCC_TRY(check(driver.create_event(&engine.last_call, CU_EVENT_DISABLE_TIMING), "create an event"));
  DOCCC_TRY(allocate_zeros(engine.executors, kLibrary.function_count));
  for (int i = 0; i < kLibrary.function_count; ++i) {
    DOCCC_TRY(open(engine.executors[i].workspace, *engine.gpu->code[i].plan));
  }
  return DOCCC_OK;
}

// Undoes as much as `open` did, once the calls under way have ended.
static void close(Engine& engine) {
  ContextScope scope(engine.gpu->context);
  RelaxedCapture relaxed;
  if (engine.has_run) driver.synchronize_event(engine.last_call);
  for (int i = 0; engine.executors && i < kLibrary.function_count; ++i) {
    engine.executors[i].graphs.clear();
    close(engine.executors[i].workspace);
  }
  if (engine.last_call) driver.destroy_event(engine.last_call);
  if (engine.private_stream) driver.destroy_stream(engine.private_stream);
}

static int wait_for_calls(Engine& engine, const char* when = "") {
  if (engine.has_run) {
    RelaxedCapture relaxed;
    DOCCC_TRY(check(driver.synchronize_event(engine.last_call), "run the model"));
  }
  return take_fault(*engine.shared, when);
}

// Does `work(run)` between the copies that the call needs. `in_parts` leaves some uploads to the run.
template <class Work>
static int run_in(Workspace& workspace, Engine& engine, const Call& call, Work work, bool in_parts = false) {
  const Gpu& gpu = *engine.gpu;
  const Code& code = gpu.code[call.function];
  place_buffers(workspace, call);
  DOCCC_TRY(stage_inputs(workspace, call, in_parts));
  char* const* inputs = workspace.addresses;
  char* const* outputs = inputs + code.plan->counts.inputs;
  int* const faults = reinterpret_cast<int*>(workspace.faults);
  const int* const lengths = reinterpret_cast<int*>(workspace.lengths);
  const Frame frame = {gpu.weights, workspace.arena.start, workspace.layout.starts, inputs, outputs, call.dims,
                       lengths,     faults,                gpu.multiprocessors};
  const Run run = {gpu,       *code.plan,     code.kernels,   engine.overlap, frame,
                   call.dims, *engine.shared, workspace.side, call, in_parts};
  const int status = work(run);
  if (status == DOCCC_OK || status == DOCCC_INVALID_DATA) {
    DOCCC_TRY(deliver_outputs(workspace, call, status == DOCCC_INVALID_DATA));
  } else if (status != DOCCC_DEVICE_ERROR) {
    // A fault word that stayed set would turn the next call's outputs into NaNs.
    DOCCC_TRY(launch_fault_steps(run, stream_of(call), false, ignore_launch));
  }
  return status;
}

// Runs in the context's own workspace, and so after its last call, whichever stream that was on.
template <class Work>
static int run_in_turn(Engine& engine, const Call& call, Work work, bool in_parts = false) {
  DOCCC_TRY(take_fault(*engine.shared, kEarlierCall));
  Executor& executor = engine.executors[call.function];
  if (!has_room(executor.workspace, call)) {
    DOCCC_TRY(wait_for_calls(engine, kEarlierCall));
    DOCCC_TRY(make_room(executor.workspace, call));
  }
  const CUstream stream = stream_of(call);
  unsigned long long id;
  DOCCC_TRY(check(driver.get_stream_id(stream, &id), "use the stream"));
  if (engine.has_run && id != engine.last_stream) {
    DOCCC_TRY(check(driver.wait_for_event(stream, engine.last_call, 0), "wait for the last call"));
  }
  if (call.state) {
    DOCCC_TRY(require_same_gpu(*call.state, engine.gpu));
    DOCCC_TRY(follow_last_call(*call.state, stream, id));
  }
  // Even a call that fails may have left work on the stream.
  const int status = run_in(executor.workspace, engine, call, work, in_parts);
  CUresult recorded = driver.record_event(engine.last_call, stream);
  if (call.state && recorded == CUDA_SUCCESS) recorded = record_call(*call.state, stream, id);
  engine.has_run = true;
  engine.last_stream = id;
  if (status != DOCCC_OK && call.host_memory) {
    RelaxedCapture relaxed;
    driver.synchronize_event(engine.last_call);  // the caller may free the buffers that copies still use
  }
  DOCCC_TRY(status);
  DOCCC_TRY(check(recorded, "run the model"));
  return call.host_memory ? wait_for_calls(engine) : DOCCC_OK;
}

static int run_captured(Engine& engine, const Call& call, const Capture& capture) {
  if (call.host_memory) {
    return fail(DOCCC_INVALID_ARGUMENT,
                "a call on host memory waits for its result, so it cannot be captured");
  }
  if (plan_of(engine, call).flow.scalar_count > 0) {
    return fail(DOCCC_INVALID_ARGUMENT,
                "the data decide a branch, a loop or a size here, so a call waits and cannot be captured");
  }
  if (call.has_caches) {
    return fail(DOCCC_INVALID_ARGUMENT, "the lengths of the state's caches change, so no call can be captured");
  }
  if (call.draws_anew) {
    return fail(DOCCC_INVALID_ARGUMENT,
                "each replay of a captured call draws the same random numbers; give it a seed to accept that");
  }
  if (call.state) DOCCC_TRY(require_same_gpu(*call.state, engine.gpu));
  if (capture.status == CU_STREAM_CAPTURE_STATUS_INVALIDATED) {
    return check(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, "use the stream");
  }
  Workspace* workspace;
  DOCCC_TRY(reserve(engine.shared, capture, call, workspace));
  return run_in(*workspace, engine, call,
                [&](const Run& run) { return launch_rest(run, run.start(), stream_of(call)); });
}

int create_engine(Engine** result, const doccc_options& options) {
  if (forked) return refuse_after_fork();
  Engine* engine;
  DOCCC_TRY(allocate_zeros(engine));
  if (const int status = open(*engine, options.device)) {
    destroy_engine(engine);
    return status;
  }
  *result = engine;
  return DOCCC_OK;
}

int create_state_memory(Engine* engine, size_t bytes, StateMemory** result, char** start) {
  if (forked) return refuse_after_fork();
  StateMemory* memory;
  DOCCC_TRY(allocate_zeros(memory));
  memory->gpu = retain_gpu(engine->gpu);
  if (const int status = open(*memory, bytes)) {
    destroy_state_memory(memory);
    return status;
  }
  *result = memory;
  *start = memory->start;
  return DOCCC_OK;
}

int run_engine(Engine* engine, const Call& call) {
  if (forked) return refuse_after_fork();
  ContextScope scope(engine->gpu->context);
  DOCCC_TRY(scope.status);
  Capture capture = {};
  DOCCC_TRY(inspect(stream_of(call), capture));
  if (capture.status != CU_STREAM_CAPTURE_STATUS_NONE) return run_captured(*engine, call, capture);
  if (call.host_memory && plan_of(*engine, call).part_count > 0) {
    // No graph: the host copies each chunk's inputs while the GPU works on the chunk before.
    const auto launch_all = [&](const Run& run) { return launch_rest(run, run.start(), stream_of(call)); };
    return run_in_turn(*engine, call, launch_all, true);
  }
  return run_in_turn(*engine, call, [&](const Run& run) {
    Executor& executor = engine->executors[call.function];
    const Graph* graph;
    DOCCC_TRY(executor.graphs.find(run, executor.workspace, engine->private_stream, graph));
    return replay_and_finish(*graph, run, stream_of(call));
  });
}

int synchronize_engine(Engine* engine) {
  if (forked) return refuse_after_fork();
  ContextScope scope(engine->gpu->context);
  DOCCC_TRY(scope.status);
  free_unused_reservations();
  return wait_for_calls(*engine, kEarlierCall);
}

void destroy_engine(Engine* engine) {
  if (engine->shared && !forked) {
    if (engine->gpu) close(*engine);
    free_unused_reservations();
    release(engine->shared);
  }
  free(engine->executors);
  free(engine);
}

int time_regions(Engine* engine, const Call& call, int repeats, double* seconds) {
  if (forked) return refuse_after_fork();
  ContextScope scope(engine->gpu->context);
  DOCCC_TRY(scope.status);
  Capture capture = {};
  DOCCC_TRY(inspect(stream_of(call), capture));
  if (capture.status != CU_STREAM_CAPTURE_STATUS_NONE) {
    return fail(DOCCC_INVALID_ARGUMENT, "regions cannot be timed on a stream that is being captured");
  }
  DOCCC_TRY(run_in_turn(*engine, call, [&](const Run& run) {
    return RegionTimer(run, stream_of(call), engine->private_stream).measure(repeats, seconds);
  }));
  return wait_for_calls(*engine);
}

int peek_engine(Engine* engine, const Call& call, const Peek& peek) {
  if (forked) return refuse_after_fork();
  ContextScope scope(engine->gpu->context);
  DOCCC_TRY(scope.status);
  const Plan& plan = plan_of(*engine, call);
  DOCCC_TRY(run_in_turn(*engine, call, [&](const Run& run) -> int {
    // Counted on a first walk, since the sizes decide which of a region's variants runs.
    int count = 0;
    for (Cursor at = run.start(); at.is_at_launch(); at.advance(), ++count) {
      if (plan.steps[at.step].region > peek.region) break;
    }
    Cursor cursor = run.start();
    DOCCC_TRY(launch_steps(run, cursor, count, stream_of(call)));
    if (cursor.is_at_launch()) DOCCC_TRY(launch_fault_steps(run, stream_of(call), false, ignore_launch));
    if (peek.bytes == 0) return DOCCC_OK;
    const size_t slot = peek.slots[engine->gpu->arch];
    const CUdeviceptr from = device_address(run.frame.arena + run.frame.slot_starts[slot]);
    return check(driver.download(peek.data, from, peek.bytes, stream_of(call)), "copy from the workspace");
  }));
  return wait_for_calls(*engine);
}

}  // namespace doccc
