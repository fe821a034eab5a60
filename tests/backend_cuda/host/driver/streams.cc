// The stand-in's streams, events and graphs. Work runs only once something waits for it, so work that is
// not ordered before a wait has not happened after it.
#include <functional>
#include <list>
#include <memory>
#include <set>
#include <utility>

#include "api.h"
#include "launches.h"

using namespace emulator;

// Its destructor runs with the last reference. A real driver runs it some time later, on a thread of its own.
struct UserObject {
  void* data;
  CUhostFn destructor;

  ~UserObject() { destructor(data); }
};

using UserObjects = std::vector<std::shared_ptr<UserObject>>;

// The references that the caller owns.
struct CUuserObject_st {
  UserObjects references;
};

// A kernel, or else other work.
struct CUgraphNode_st {
  Grid grid;
  std::function<void()> other;
  size_t position = 0;
};

struct CUgraph_st {
  std::deque<CUgraphNode_st> nodes;
  UserObjects owned;
};

struct CUgraphExec_st {
  std::vector<CUgraphNode_st> nodes;
  UserObjects owned;
};

struct Queue {
  std::list<CUgraphNode_st> waiting;
  size_t finished = 0;

  size_t end() const { return finished + waiting.size(); }
};

static unsigned long long last_id;

struct CUstream_st {
  unsigned long long id = ++last_id;
  std::shared_ptr<Queue> queue = std::make_shared<Queue>();
  CUstreamCaptureStatus capture_status = CU_STREAM_CAPTURE_STATUS_NONE;
  CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_RELAXED;
  unsigned long long capture_id = 0;
  CUgraph graph = nullptr;
  CUgraphNode last_node = nullptr;
  CUstream origin = nullptr;  // of a stream that a captured event has drawn into a capture
  bool is_joined = true;      // whether the origin has waited for all that it has captured
};

struct CUevent_st {
  bool timed;
  std::shared_ptr<Queue> queue = std::make_shared<Queue>();
  size_t position = 0;
  CUstream captured_on = nullptr;
  std::shared_ptr<double> time = std::make_shared<double>();
};

namespace {

CUstream_st default_stream;
std::set<CUstream> streams = {&default_stream};
thread_local CUstreamCaptureMode thread_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

// A real GPU is lost after a fault. This one reports it at the next wait and goes on, to serve the next test.
std::string kernel_error;

// Time passes only in kernels. Each takes 1 ms, or 1.25 in spells, as when a real GPU holds back its clock.
double milliseconds;

void tick() {
  constexpr int kKernelsInASpell = 400;
  static long kernels;
  milliseconds += kernels++ / kKernelsInASpell % 2 ? 1.25 : 1;
}

CUstream_st& resolve(CUstream stream) {
  return stream == nullptr || stream == CU_STREAM_LEGACY ? default_stream : *stream;
}

bool is_capturing(CUstream stream) { return resolve(stream).capture_status != CU_STREAM_CAPTURE_STATUS_NONE; }

void advance(Queue& queue, size_t position) {
  while (queue.finished < position) {
    const CUgraphNode_st node = std::move(queue.waiting.front());
    queue.waiting.pop_front();
    ++queue.finished;
    if (node.other) {
      node.other();
    } else if (kernel_error.empty()) {
      kernel_error = execute(node.grid);
      tick();
    }
  }
}

CUresult report_kernel_error() {
  if (kernel_error.empty()) return CUDA_SUCCESS;
  return refuse(CUDA_ERROR_LAUNCH_FAILED, std::exchange(kernel_error, ""));
}

CUresult spoil(CUstream_st& stream, const char* function) {
  stream.capture_status = CU_STREAM_CAPTURE_STATUS_INVALIDATED;
  return refuse(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
                std::string(function) + " was called during a capture");
}

CUresult synchronize(CUstream handle) {
  CUstream_st& stream = resolve(handle);
  if (is_capturing(handle)) return spoil(stream, "a function that waits");
  advance(*stream.queue, stream.queue->end());
  return report_kernel_error();
}

CUresult enqueue(CUstream handle, CUgraphNode_st node) {
  CUstream_st& stream = resolve(handle);
  if (stream.capture_status == CU_STREAM_CAPTURE_STATUS_INVALIDATED)
    return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
  if (stream.graph) {
    node.position = stream.graph->nodes.size();
    stream.is_joined = !stream.origin;
    stream.last_node = &stream.graph->nodes.emplace_back(std::move(node));
  } else {
    stream.queue->waiting.push_back(std::move(node));
  }
  return CUDA_SUCCESS;
}

// A graph's nodes run in the order of their capture, which every wait already agrees with.
CUresult wait_in_capture(CUstream_st& stream, CUstream_st& other) {
  if (!other.graph || (stream.graph && stream.graph != other.graph)) return CUDA_ERROR_STREAM_CAPTURE_MERGE;
  if (other.origin == &stream) other.is_joined = true;
  if (stream.graph) return CUDA_SUCCESS;
  stream.capture_status = other.capture_status;
  stream.capture_mode = other.capture_mode;
  stream.capture_id = other.capture_id;
  stream.graph = other.graph;
  stream.origin = other.origin ? other.origin : &other;
  return CUDA_SUCCESS;
}

// Ends the capture on the streams that forked from `origin`, and spoils it unless all have joined.
void release_forks(CUstream origin) {
  for (CUstream stream : streams) {
    if (stream->origin != origin) continue;
    if (!stream->is_joined) origin->capture_status = CU_STREAM_CAPTURE_STATUS_INVALIDATED;
    *stream = {stream->id, stream->queue};
  }
}

void* on_host(CUdeviceptr address) { return reinterpret_cast<void*>(address); }

template <class T>
CUresult create(T** handle, T object) {
  *handle = new T(std::move(object));
  ++live_objects;
  return CUDA_SUCCESS;
}

template <class T>
CUresult destroy(T* handle) {
  delete handle;
  --live_objects;
  return CUDA_SUCCESS;
}

}  // namespace

void emulator::finish_streams() {
  for (CUstream stream : streams) advance(*stream->queue, stream->queue->end());
}

CUresult emulator::check_no_capture(const char* function) {
  if (thread_mode == CU_STREAM_CAPTURE_MODE_RELAXED) return CUDA_SUCCESS;
  for (CUstream stream : streams) {
    if (stream->graph && stream->capture_mode != CU_STREAM_CAPTURE_MODE_RELAXED)
      return spoil(*stream, function);
  }
  return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize() {
  ENTER_WITH_CONTEXT();
  TRY(check_no_capture(__func__));
  finish_streams();
  return report_kernel_error();
}

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
  ENTER_WITH_CONTEXT();
  REQUIRE(flags == CU_STREAM_NON_BLOCKING);  // no stream here waits for the default one
  create(stream, {});
  streams.insert(*stream);
  return CUDA_SUCCESS;
}

CUresult cuStreamDestroy_v2(CUstream stream) {
  ENTER_WITH_CONTEXT();
  REQUIRE(streams.erase(stream));
  advance(*stream->queue, stream->queue->end());
  return destroy(stream);
}

CUresult cuStreamGetId(CUstream stream, unsigned long long* id) {
  ENTER_WITH_CONTEXT();
  *id = resolve(stream).id;
  return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream) {
  ENTER_WITH_CONTEXT();
  TRY(check_no_capture(__func__));
  return synchronize(stream);
}

CUresult cuMemcpyHtoDAsync_v2(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
  ENTER_WITH_CONTEXT();
  REQUIRE(is_on_device(to, bytes));
  mark_uploaded(to);
  std::string data(static_cast<const char*>(from), bytes);  // pageable memory is read before the call returns
  return enqueue(stream, {{}, [to, data = std::move(data)] {
                            data.copy(static_cast<char*>(on_host(to)), data.size());
                          }});
}

CUresult cuMemcpyHtoD_v2(CUdeviceptr to, const void* from, size_t bytes) {
  return bytes ? cuMemcpyHtoDAsync_v2(to, from, bytes, nullptr) : CUDA_SUCCESS;
}

// A copy to pageable memory has ended when the call returns.
CUresult cuMemcpyDtoHAsync_v2(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
  ENTER_WITH_CONTEXT();
  REQUIRE(is_on_device(from, bytes));
  TRY(synchronize(stream));
  memcpy(to, on_host(from), bytes);
  return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoDAsync_v2(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  ENTER_WITH_CONTEXT();
  REQUIRE(is_on_device(to, bytes) && is_on_device(from, bytes));
  return enqueue(stream, {{}, [=] { memcpy(on_host(to), on_host(from), bytes); }});
}

CUresult cuMemsetD32Async(CUdeviceptr to, unsigned word, size_t count, CUstream stream) {
  ENTER_WITH_CONTEXT();
  REQUIRE(to % sizeof word == 0 && is_on_device(to, count * sizeof word));
  mark_uploaded(to);
  return enqueue(stream, {{}, [=] { std::fill_n(reinterpret_cast<unsigned*>(on_host(to)), count, word); }});
}

CUresult cuEventCreate(CUevent* event, unsigned flags) {
  ENTER_WITH_CONTEXT();
  return create(event, {!(flags & CU_EVENT_DISABLE_TIMING)});
}

CUresult cuEventDestroy_v2(CUevent event) {
  ENTER_WITH_CONTEXT();
  return destroy(event);
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  ENTER_WITH_CONTEXT();
  event->captured_on = is_capturing(stream) ? stream : nullptr;
  if (event->captured_on) return event->timed ? spoil(*stream, __func__) : CUDA_SUCCESS;
  enqueue(stream, {{}, [time = event->time] { *time = milliseconds; }});
  event->queue = resolve(stream).queue;
  event->position = event->queue->end();
  return CUDA_SUCCESS;
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
  ENTER_WITH_CONTEXT();
  if (event->captured_on) return wait_in_capture(resolve(stream), *event->captured_on);
  if (is_capturing(stream)) return CUDA_ERROR_STREAM_CAPTURE_ISOLATION;
  return enqueue(stream, {{}, [recorded = *event] { advance(*recorded.queue, recorded.position); }});
}

CUresult cuEventSynchronize(CUevent event) {
  ENTER_WITH_CONTEXT();
  TRY(check_no_capture(__func__));
  advance(*event->queue, event->position);
  return report_kernel_error();
}

// cuda.h maps this name to whichever version is its newest, and the engine asks for the first.
#undef cuEventElapsedTime
extern "C" __attribute__((visibility("default"))) CUresult cuEventElapsedTime(float* ms, CUevent start,
                                                                              CUevent end) {
  ENTER_WITH_CONTEXT();
  for (CUevent event : {start, end}) {
    REQUIRE(event->timed && event->position > 0);
    if (event->queue->finished < event->position) return CUDA_ERROR_NOT_READY;
  }
  *ms = *end->time - *start->time;
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** arguments, void**) {
  ENTER_WITH_CONTEXT();
  int cluster = 1;
  TRY(read_attributes(*config, cluster));
  CUgraphNode_st node;
  TRY(describe_grid(node.grid, function, *config, cluster, arguments));
  return enqueue(config->hStream, std::move(node));
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  ENTER();
  std::swap(*mode, thread_mode);
  return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture_v2(CUstream stream, CUstreamCaptureMode mode) {
  ENTER_WITH_CONTEXT();
  REQUIRE(&resolve(stream) != &default_stream && !is_capturing(stream));
  stream->capture_status = CU_STREAM_CAPTURE_STATUS_ACTIVE;
  stream->capture_mode = mode;
  stream->capture_id = ++last_id;
  return create(&stream->graph, {});
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  ENTER_WITH_CONTEXT();
  REQUIRE(is_capturing(stream) && !stream->origin);
  release_forks(stream);
  stream->last_node = nullptr;
  *graph = std::exchange(stream->graph, nullptr);
  if (std::exchange(stream->capture_status, CU_STREAM_CAPTURE_STATUS_NONE) ==
      CU_STREAM_CAPTURE_STATUS_ACTIVE) {
    return CUDA_SUCCESS;
  }
  destroy(std::exchange(*graph, nullptr));
  return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
}

CUresult cuStreamGetCaptureInfo_v3(CUstream handle, CUstreamCaptureStatus* status, cuuint64_t* id,
                                   CUgraph* graph, const CUgraphNode** nodes, const CUgraphEdgeData** edges,
                                   size_t* count) {
  ENTER_WITH_CONTEXT();
  static const CUgraphEdgeData plain_edge = {};
  CUstream_st& stream = resolve(handle);
  *status = stream.capture_status;
  if (*status != CU_STREAM_CAPTURE_STATUS_ACTIVE) return CUDA_SUCCESS;
  if (id) *id = stream.capture_id;
  if (graph) *graph = stream.graph;
  if (nodes) *nodes = &stream.last_node;
  if (edges) *edges = &plain_edge;
  if (count) *count = stream.last_node != nullptr;
  return CUDA_SUCCESS;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* instance, CUgraph graph, unsigned long long) {
  ENTER_WITH_CONTEXT();
  return create(instance, {{graph->nodes.begin(), graph->nodes.end()}, graph->owned});
}

CUresult cuGraphExecKernelNodeSetParams_v2(CUgraphExec instance, CUgraphNode node,
                                           const CUDA_KERNEL_NODE_PARAMS* parameters) {
  ENTER_WITH_CONTEXT();
  REQUIRE(node->position < instance->nodes.size() && !node->other);
  Grid& grid = instance->nodes[node->position].grid;
  return describe_grid(grid, parameters->func, *parameters, grid.cluster, parameters->kernelParams);
}

CUresult cuGraphLaunch(CUgraphExec instance, CUstream stream) {
  ENTER_WITH_CONTEXT();
  if (is_capturing(stream)) return spoil(*stream, __func__);
  for (const CUgraphNode_st& node : instance->nodes) enqueue(stream, node);
  // A launch keeps the instance's user objects until it has ended.
  return enqueue(stream, {{}, [owned = instance->owned] {}});
}

CUresult cuUserObjectCreate(CUuserObject* object, void* data, CUhostFn destructor, unsigned count,
                            unsigned flags) {
  ENTER();
  REQUIRE(count > 0 && flags == CU_USER_OBJECT_NO_DESTRUCTOR_SYNC);
  const std::shared_ptr<UserObject> shared(new UserObject{data, destructor});
  return create(object, {UserObjects(count, shared)});
}

CUresult cuUserObjectRelease(CUuserObject object, unsigned count) {
  ENTER();
  REQUIRE(count > 0 && count <= object->references.size());
  object->references.resize(object->references.size() - count);
  return object->references.empty() ? destroy(object) : CUDA_SUCCESS;
}

CUresult cuGraphRetainUserObject(CUgraph graph, CUuserObject object, unsigned count, unsigned flags) {
  ENTER();
  REQUIRE(graph && count > 0 && flags == 0);
  graph->owned.insert(graph->owned.end(), count, object->references.front());
  return CUDA_SUCCESS;
}

CUresult cuGraphExecDestroy(CUgraphExec instance) {
  ENTER_WITH_CONTEXT();
  return destroy(instance);
}

CUresult cuGraphDestroy(CUgraph graph) {
  ENTER_WITH_CONTEXT();
  return destroy(graph);
}
