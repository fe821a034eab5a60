// The plan as a CUDA graph. A graph holds sizes and addresses: there is one for each recent set of
// dimensions, and new addresses are patched into it.
//
// Loops are written out in it. It stops at the first scalar that the host must read, or once it has grown
// large, and the steps that remain are launched directly.
#pragma once

#include "doccc/host/launch.h"
#include "doccc/host/workspace.h"

namespace doccc {

inline int copy_dims(int64_t*& copy, const Run& run) {
  DOCCC_TRY(allocate_zeros(copy, run.plan.counts.all_dims()));
  memcpy(copy, run.dims, run.plan.counts.all_dims() * sizeof(int64_t));
  return DOCCC_OK;
}

// A kernel whose arguments hold addresses of the caller's.
struct CallerNode {
  int step;
  CUgraphNode node;
  unsigned char* arguments;  // as the instance has them
  int64_t* dims;             // as they were at its launch
};

struct Graph {
  CUgraph definition;    // its nodes name the instance's, so it must live as long
  CUgraphExec instance;  // null if no step has any blocks
  CallerNode* nodes;
  int node_count;
  int next_step;  // where the run goes on, with the inner dimensions of `dims`
  int64_t* dims;
  char** addresses;  // of the buffers, as the instance has them
};

// A launch that is still under way keeps what it needs.
inline void close(Graph& graph) {
  if (graph.instance) driver.destroy_instance(graph.instance);
  if (graph.definition) driver.destroy_graph(graph.definition);
  for (int i = 0; i < graph.node_count; ++i) {
    free(graph.nodes[i].arguments);
    free(graph.nodes[i].dims);
  }
  free(graph.nodes);
  free(graph.dims);
  free(graph.addresses);
  graph = {};
}

inline int remember_node(Graph& graph, int step, const Run& run, const Launch& launch, CUstream stream) {
  Capture capture = {};
  DOCCC_TRY(inspect(stream, capture));
  if (capture.last_node_count != 1) {
    return fail(DOCCC_DEVICE_ERROR, "a captured kernel left %zu last nodes in its graph",
                capture.last_node_count);
  }
  CallerNode& node = graph.nodes[graph.node_count++];
  node.step = step;
  node.node = capture.last_nodes[0];
  DOCCC_TRY(allocate_zeros(node.arguments, launch.size));
  memcpy(node.arguments, launch.arguments, launch.size);
  return copy_dims(node.dims, run);
}

// Fills an empty graph with up to `count` of the first steps. `stream` is one that nothing else uses.
inline int capture_steps(Graph& graph, const Run& run, int count, CUstream stream) {
  const Plan& plan = run.plan;
  DOCCC_TRY(allocate_zeros(graph.nodes, count + fault_step_count(plan)));
  RelaxedCapture relaxed;
  DOCCC_TRY(check(driver.begin_capture(stream, CU_STREAM_CAPTURE_MODE_RELAXED), "start a graph"));
  bool empty = true;
  Cursor cursor = run.start();
  const auto launched = [&](int step, const Launch& launch, CUstream own) -> int {
    empty = false;
    const bool touches_caller = is_fault_step(plan, step) || plan.steps[step].touches_caller;
    return touches_caller ? remember_node(graph, step, run, launch, own) : DOCCC_OK;
  };
  const int status = launch_steps(run, cursor, count, stream, launched);
  graph.next_step = cursor.step;
  const CUresult ended = driver.end_capture(stream, &graph.definition);
  DOCCC_TRY(status);
  DOCCC_TRY(check(ended, "finish a graph"));
  if (empty) return DOCCC_OK;
  CUgraphExec instance;
  DOCCC_TRY(check(driver.instantiate_graph(&instance, graph.definition, 0), "instantiate a graph"));
  graph.instance = instance;
  return DOCCC_OK;
}

inline int replay(const Graph& graph, CUstream stream) {
  return graph.instance ? check(driver.launch_graph(graph.instance, stream), "launch the model") : DOCCC_OK;
}

inline int replay_and_finish(const Graph& graph, const Run& run, CUstream stream) {
  DOCCC_TRY(replay(graph, stream));
  memcpy(run.dims, graph.dims, run.plan.counts.all_dims() * sizeof(int64_t));
  return launch_rest(run, {&run.plan.flow, run.dims, graph.next_step}, stream);
}

// Launches that are already on a stream keep their arguments.
inline int patch(const Graph& graph, CallerNode& node, Run run) {
  Launch launch;
  run.frame.dims = node.dims;
  DOCCC_TRY(describe(run, node.step, launch));
  if (memcmp(node.arguments, launch.arguments, launch.size) == 0) return DOCCC_OK;
  const Kernel& kernel = run.plan.kernels[launch.kernel];
  void* arguments[] = {launch.arguments};
  CUDA_KERNEL_NODE_PARAMS parameters = {};
  parameters.func = run.kernels[launch.kernel];
  parameters.gridDimX = unsigned(launch.blocks);
  parameters.blockDimX = kernel.threads;
  parameters.gridDimY = parameters.gridDimZ = parameters.blockDimY = parameters.blockDimZ = 1;
  parameters.sharedMemBytes = placement_of(run, launch).shared_bytes;
  parameters.kernelParams = arguments;
  DOCCC_TRY(check(driver.patch_node(graph.instance, node.node, &parameters), "give a graph new addresses"));
  memcpy(node.arguments, launch.arguments, launch.size);
  return DOCCC_OK;
}

class GraphCache {
 public:
  // The graph for this run, up to date. `addresses` are those of the run's buffers.
  int find(const Run& run, char* const* addresses, CUstream private_stream, const Graph*& result) {
    Graph& graph = bring_to_front(run);
    const int status =
        graph.dims ? update(graph, run, addresses) : build(graph, run, addresses, private_stream);
    if (status != DOCCC_OK) close(graph);
    result = &graph;
    return status;
  }

  void clear() {
    for (Graph& graph : graphs_) close(graph);
  }

 private:
  static constexpr int kCapacity = 32;
  static constexpr int kMostRepeatedSteps = 4096;

  static size_t address_bytes(const Run& run) { return run.plan.counts.buffers() * sizeof(char*); }

  static bool serves(const Graph& graph, const Run& run) {
    return graph.dims && memcmp(graph.dims, run.dims, run.plan.counts.dims * sizeof(int64_t)) == 0;
  }

  // The graph for these dimensions, or else an empty one in place of the longest unused.
  Graph& bring_to_front(const Run& run) {
    int at = 0;
    while (at < kCapacity - 1 && !serves(graphs_[at], run)) ++at;
    Graph found = graphs_[at];
    if (!serves(found, run)) close(found);
    memmove(graphs_ + 1, graphs_, at * sizeof(Graph));
    return graphs_[0] = found;
  }

  static int build(Graph& graph, const Run& run, char* const* addresses, CUstream stream) {
    DOCCC_TRY(allocate_zeros(graph.addresses, run.plan.counts.buffers()));
    memcpy(graph.addresses, addresses, address_bytes(run));
    const Plan& plan = run.plan;
    const int count = plan.step_count + (plan.flow.is_straight ? 0 : kMostRepeatedSteps);
    DOCCC_TRY(capture_steps(graph, run, count, stream));
    return copy_dims(graph.dims, run);
  }

  static int update(Graph& graph, const Run& run, char* const* addresses) {
    if (memcmp(graph.addresses, addresses, address_bytes(run)) == 0) return DOCCC_OK;
    memcpy(graph.addresses, addresses, address_bytes(run));
    for (int i = 0; i < graph.node_count; ++i) DOCCC_TRY(patch(graph, graph.nodes[i], run));
    return DOCCC_OK;
  }

  Graph graphs_[kCapacity];  // the most recently used first
};

}  // namespace doccc
