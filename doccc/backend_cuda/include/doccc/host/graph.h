// A plan as a CUDA graph. New addresses and sizes are patched into it, for as long as the same kernels run.
//
// Loops are written out in it. It stops at the first scalar that the host must read, or once it has grown
// large, and the steps that remain are launched directly.
#pragma once

#include "doccc/host/launch.h"
#include "doccc/host/workspace.h"

namespace doccc {

// One step, as the graph's instance has it.
struct Node {
  int step;
  int64_t chunk;     // of its stream loop, which decides the stream that it was captured on
  CUgraphNode node;  // null if the step has no blocks
  int64_t blocks;
  int carveout;  // as in its placement. That is an attribute, which no patch can change
  unsigned char* arguments;
};

struct Graph {
  CUgraph definition;    // its nodes name the instance's, so it must live as long
  CUgraphExec instance;  // null if no step has any blocks
  Node* nodes;           // the plan's own steps, and then any fault steps
  int node_count;
  int next_step;  // where the run goes on, with the inner dimensions of `dims`

  // What the nodes were last made for.
  int64_t* dims;
  char** addresses;
  int64_t workspace_moves;
};

// A launch that is still under way keeps what it needs.
inline void close(Graph& graph) {
  if (graph.instance) driver.destroy_instance(graph.instance);
  if (graph.definition) driver.destroy_graph(graph.definition);
  for (int i = 0; i < graph.node_count; ++i) free(graph.nodes[i].arguments);
  free(graph.nodes);
  free(graph.dims);
  free(graph.addresses);
  graph = {};
}

inline int64_t chunk_at(const Run& run, int step) {
  const int counter = is_fault_step(run.plan, step) ? kNoCounter : run.plan.steps[step].counter;
  return counter == kNoCounter ? 0 : run.dims[counter];
}

inline int remember_node(Graph& graph, const Run& run, int step, const Launch& launch, CUstream stream) {
  Node& node = graph.nodes[graph.node_count++];
  node.step = step;
  node.chunk = chunk_at(run, step);
  if (launch.blocks <= 0) return DOCCC_OK;
  Capture capture = {};
  DOCCC_TRY(inspect(stream, capture));
  if (capture.last_node_count != 1) {
    return fail(DOCCC_DEVICE_ERROR, "a captured kernel left %zu last nodes in its graph",
                capture.last_node_count);
  }
  node.node = capture.last_nodes[0];
  node.blocks = launch.blocks;
  node.carveout = placement_of(run, launch).carveout;
  DOCCC_TRY(allocate_zeros(node.arguments, launch.size));
  memcpy(node.arguments, launch.arguments, launch.size);
  return DOCCC_OK;
}

// Fills an empty graph with up to `count` of the first steps. `stream` is one that nothing else uses.
inline int capture_steps(Graph& graph, const Run& run, int count, CUstream stream) {
  DOCCC_TRY(allocate_zeros(graph.nodes, count + fault_step_count(run.plan)));
  RelaxedCapture relaxed;
  DOCCC_TRY(check(driver.begin_capture(stream, CU_STREAM_CAPTURE_MODE_RELAXED), "start a graph"));
  bool empty = true;
  Cursor cursor = run.start();
  const auto launched = [&](int step, const Launch& launch, CUstream own) {
    empty &= launch.blocks <= 0;
    return remember_node(graph, run, step, launch, own);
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

inline void note_call(Graph& graph, const Run& run, const Workspace& workspace) {
  memcpy(graph.dims, run.dims, run.plan.counts.all_dims() * sizeof(int64_t));
  memcpy(graph.addresses, workspace.addresses, run.plan.counts.buffers() * sizeof(char*));
  graph.workspace_moves = workspace.moves;
}

inline int build(Graph& graph, const Run& run, const Workspace& workspace, CUstream stream) {
  constexpr int kMostRepeatedSteps = 4096;
  const Plan& plan = run.plan;
  DOCCC_TRY(allocate_zeros(graph.dims, plan.counts.all_dims()));
  DOCCC_TRY(allocate_zeros(graph.addresses, plan.counts.buffers()));
  const int count = plan.step_count + (plan.flow.is_straight ? 0 : kMostRepeatedSteps);
  DOCCC_TRY(capture_steps(graph, run, count, stream));
  note_call(graph, run, workspace);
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

// Whether the run takes the graph's steps. At other sizes it may take other variants, or repeat a loop more.
inline bool takes_same_steps(const Graph& graph, const Run& run) {
  Cursor cursor = run.start();
  for (const Node* node = graph.nodes; node < graph.nodes + graph.node_count; ++node, cursor.advance()) {
    if (is_fault_step(run.plan, node->step)) break;
    if (cursor.step != node->step || chunk_at(run, node->step) != node->chunk) return false;
  }
  return cursor.step == graph.next_step;
}

inline Dependencies changes_since(const Graph& graph, const Run& run, const Workspace& workspace) {
  Dependencies changes = {};
  for (int i = 0; i < run.plan.counts.dims; ++i) {
    if (graph.dims[i] != run.dims[i]) changes.dims |= Dependencies::bit(i);
  }
  for (int i = 0; i < run.plan.counts.buffers(); ++i) {
    if (graph.addresses[i] != workspace.addresses[i]) changes.buffers |= Dependencies::bit(i);
  }
  return changes;
}

// Whether the sizes that the caller chooses are the graph's. A cache that grows is not worth a new graph for
// the sake of a carve-out, which is only a hint.
inline bool has_same_chosen_sizes(const Graph& graph, const Run& run) {
  for (int i = 0; i < run.plan.counts.dims; ++i) {
    if (!run.plan.counts.is_length[i] && graph.dims[i] != run.dims[i]) return false;
  }
  return true;
}

// `fits` tells whether the node could be made to serve. Launches that are on a stream keep their arguments.
inline int patch(const Graph& graph, Node& node, const Run& run, bool keeps_carveout, bool& fits) {
  Launch launch;
  DOCCC_TRY(describe(run, node.step, launch));
  fits = (launch.blocks > 0) == (node.node != nullptr);
  if (!fits || !node.node) return DOCCC_OK;
  if (launch.blocks == node.blocks && memcmp(node.arguments, launch.arguments, launch.size) == 0) {
    return DOCCC_OK;
  }
  const Placement placement = placement_of(run, launch);
  fits = keeps_carveout || placement.carveout == node.carveout;
  if (!fits) return DOCCC_OK;
  void* arguments[] = {launch.arguments};
  CUDA_KERNEL_NODE_PARAMS parameters = {};
  parameters.func = run.kernels[launch.kernel];
  parameters.gridDimX = unsigned(launch.blocks);
  parameters.blockDimX = run.plan.kernels[launch.kernel].threads;
  parameters.gridDimY = parameters.gridDimZ = parameters.blockDimY = parameters.blockDimZ = 1;
  parameters.sharedMemBytes = placement.shared_bytes;
  parameters.kernelParams = arguments;
  DOCCC_TRY(check(driver.patch_node(graph.instance, node.node, &parameters), "give a graph new arguments"));
  node.blocks = launch.blocks;
  memcpy(node.arguments, launch.arguments, launch.size);
  return DOCCC_OK;
}

// Makes the graph serve this run, if it can. Only the steps that depend on what has changed are looked at.
inline int update(Graph& graph, const Run& run, const Workspace& workspace, bool& fits) {
  constexpr int64_t kHalfPatched = -1;  // no workspace has it, so the next update looks at every step
  const Dependencies changes = changes_since(graph, run, workspace);
  const bool has_moved = graph.workspace_moves != workspace.moves;
  fits = !changes.dims || takes_same_steps(graph, run);
  if (!fits || !(has_moved || changes.dims || changes.buffers)) return DOCCC_OK;
  const bool keeps_carveout = has_same_chosen_sizes(graph, run);
  graph.workspace_moves = kHalfPatched;
  Cursor cursor = run.start();  // it sets the counters of loops
  for (Node* node = graph.nodes; fits && node < graph.nodes + graph.node_count; ++node) {
    const bool is_own = !is_fault_step(run.plan, node->step);
    if (has_moved || !is_own || run.plan.steps[node->step].depends_on.meets(changes)) {
      DOCCC_TRY(patch(graph, *node, run, keeps_carveout, fits));
    }
    if (is_own) cursor.advance();
  }
  if (fits) note_call(graph, run, workspace);
  return DOCCC_OK;
}

}  // namespace doccc
