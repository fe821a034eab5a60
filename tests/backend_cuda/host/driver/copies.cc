// Asynchronous copies to shared memory, and the barriers that count their bytes.
#include <algorithm>

#include "machine.h"

namespace emulator {

namespace {

constexpr uint64_t kBarrierTag = 0xBA221E2000000000;
constexpr int kBarrierLimit = 1 << 20;  // on its counts of arrivals and of bytes

// A read may happen as soon as its copy starts, so its source must be within reach by then.
void touch(const void* source) { *static_cast<const volatile char*>(source); }

Barrier& barrier_in(Block& block, const void* pointer) {
  uint64_t state;
  memcpy(&state, shared_at(block, checked_address(pointer, 8, 8), 8), 8);
  if (state - kBarrierTag >= block.barriers.size()) fault("a barrier is not initialized, or was overwritten");
  return block.barriers[state - kBarrierTag];
}

void end_phase_if_complete(Barrier& barrier) {
  if (barrier.missing || barrier.missing_bytes) return;
  if (!barrier.transfers.empty())
    fault("a barrier's phase ended with more bytes on the way than it expected");
  barrier.phase ^= 1;
  barrier.missing = barrier.arrivals;
  wake(barrier.waiting);
}

// Copies one row of a box or one pixel of a column, from the element at `at`.
void land_row(const TensorMap& map, const int* at, uint32_t to) {
  const int element = map.element_bytes, bytes = map.box[0] * element;
  alignas(16) char row[1024];
  memset(row, 0, bytes);
  const char* from = map.data;
  bool inside = true;
  for (int axis = 1; axis < map.rank; ++axis) {
    inside = inside && at[axis] >= 0 && uint32_t(at[axis]) <= map.last[axis];
    from += at[axis] * map.stride_bytes[axis];
  }
  const int64_t first = std::max(at[0], 0),
                end = std::min(int64_t(at[0]) + map.box[0], int64_t(map.last[0]) + 1);
  if (inside && first < end)
    memcpy(row + (first - at[0]) * element, from + first * element, (end - first) * element);
  for (int i = 0; map.rounds_to_tf32 && i < bytes; i += 4) {
    float value;
    memcpy(&value, row + i, 4);
    const uint32_t rounded = round_bits(value, 13);
    memcpy(row + i, &rounded, 4);
  }
  for (int i = 0; i < bytes; i += 16) {
    memcpy(shared_at(*self->block, swizzled(to + i, map.swizzle_bytes), 16), row + i, 16);
  }
}

int box_extent(const TensorMap& map, int axis) {
  return (map.box[axis] + map.steps[axis] - 1) / map.steps[axis];
}

int row_count(const TensorMap& map) {
  if (map.kind == TensorMap::kWindows) return map.box[1];
  int rows = 1;
  for (int axis = 1; axis < map.rank; ++axis) rows *= box_extent(map, axis);
  return rows;
}

void land_box(const Transfer& transfer) {
  const TensorMap& map = transfer.map;
  for (int row = 0, rows = row_count(map); row < rows; ++row) {
    int at[5] = {transfer.coordinates[0]};
    for (int axis = 1, rest = row; axis < map.rank; rest /= box_extent(map, axis++)) {
      at[axis] = transfer.coordinates[axis] + rest % box_extent(map, axis) * map.steps[axis];
    }
    land_row(map, at, transfer.to + row * map.box[0] * map.element_bytes);
  }
}

// The last position of a window along x (0) or y (1).
int64_t last_window(const TensorMap& map, int axis) { return int64_t(map.last[axis + 1]) + map.upper[axis]; }

// Windows step along x within the bounding box, then start its next row, and then the next image.
void land_windows(const Transfer& transfer) {
  const TensorMap& map = transfer.map;
  const int* c = transfer.coordinates;
  int x = c[1], y = c[2], image = c[3];
  for (int pixel = 0; pixel < map.box[1]; ++pixel) {
    const int at[5] = {c[0], x + c[4], y + c[5], image};
    land_row(map, at, transfer.to + pixel * map.box[0] * map.element_bytes);
    if ((x += map.steps[1]) <= last_window(map, 0)) continue;
    x = map.lower[0];
    if ((y += map.steps[2]) <= last_window(map, 1)) continue;
    y = map.lower[1];
    image += map.steps[3];
  }
}

void land_transfers(Barrier& barrier) {
  while (!barrier.transfers.empty()) {
    const Transfer& transfer = barrier.transfers.back();
    if (transfer.map.kind == TensorMap::kBoxes) {
      land_box(transfer);
    } else if (transfer.map.kind == TensorMap::kWindows) {
      land_windows(transfer);
    } else {
      const void* from = transfer.from ? transfer.from : transfer.values;
      memcpy(shared_at(*self->block, transfer.to, transfer.bytes), from, transfer.bytes);
    }
    barrier.missing_bytes -= transfer.bytes;
    barrier.transfers.pop_back();
    end_phase_if_complete(barrier);
  }
}

// A waiter lands the transfers, so one must look again whenever that may end the phase.
void alert_one_waiter(Barrier& barrier) {
  if (barrier.missing || barrier.transfers.empty() || barrier.waiting.empty()) return;
  std::vector<Thread*> one = {barrier.waiting.back()};
  barrier.waiting.pop_back();
  wake(one);
}

void start(const Transfer& transfer, Block& block, const void* barrier_pointer) {
  Barrier& barrier = barrier_in(block, barrier_pointer);
  if (barrier.unpublished_by) fault("a copy counts towards a barrier that was not published");
  memset(shared_at(block, transfer.to, transfer.bytes), kPoison, transfer.bytes);
  barrier.transfers.push_back(transfer);
  alert_one_waiter(barrier);
}

Transfer tensor_transfer(void* to, const void* map_pointer, uint32_t kind, int rank, const int* at,
                         int count) {
  if (size_t(static_cast<const char*>(map_pointer) - grid_arguments) >= grid->arguments.size()) {
    fault("a tensor map was copied out of the kernel's arguments");
  }
  Transfer transfer = {};
  TensorMap& map = transfer.map;
  memcpy(&map, map_pointer, sizeof map);
  if (map.kind != kind || map.rank != rank) fault("a tensor map is not of this copy's kind and rank");
  if (at[0] * map.element_bytes % 16)
    fault("a copy starts at element %d, which is not aligned to 16 bytes", at[0]);
  touch(map.data);
  std::copy_n(at, count, transfer.coordinates);
  transfer.bytes = row_count(map) * map.box[0] * map.element_bytes;
  transfer.to = checked_address(to, transfer.bytes, 8 * map.swizzle_bytes);
  return transfer;
}

}  // namespace

void copy_async(void* to, const void* from, int bytes, bool wanted) {
  checked_address(to, bytes, bytes);
  if (reinterpret_cast<uintptr_t>(from) % bytes) fault("copy_async's source %p is misaligned", from);
  if (wanted) touch(from);
  memset(to, kPoison, bytes);
  self->copies.operations.push_back({to, wanted ? from : nullptr, bytes});
}

void commit_copies() { self->copies.commit(); }

void wait_for_copies(int pending) {
  self->copies.complete_all_but(pending, [](const Copy& copy) {
    copy.from ? memcpy(copy.to, copy.from, copy.bytes) : memset(copy.to, 0, copy.bytes);
  });
}

void initialize(void* barrier, int arrivals) {
  checked_address(barrier, 8, 8);
  if (arrivals < 1 || arrivals >= kBarrierLimit) fault("a barrier cannot count %d arrivals", arrivals);
  const uint64_t state = kBarrierTag + self->block->barriers.size();
  memcpy(barrier, &state, 8);
  self->block->barriers.push_back({arrivals, arrivals, 0, 0, self});
}

void publish_barriers() {
  for (Barrier& barrier : self->block->barriers) {
    if (barrier.unpublished_by != self) continue;
    barrier.unpublished_by = nullptr;
    barrier.cluster_syncs_before = self->cluster_syncs;
  }
}

void arrive(void* pointer, int expected_bytes) {
  Barrier& barrier = barrier_in(*self->block, pointer);
  if (expected_bytes < 0 || expected_bytes >= kBarrierLimit)
    fault("a barrier cannot expect %d bytes", expected_bytes);
  if (barrier.missing == 0) fault("a barrier got more arrivals than one phase takes");
  barrier.missing_bytes += expected_bytes;
  --barrier.missing;
  end_phase_if_complete(barrier);
  alert_one_waiter(barrier);
  sometimes_yield();
}

void wait(void* pointer, int parity) {
  if (parity != 0 && parity != 1) fault("%d is not a parity", parity);
  Barrier& barrier = barrier_in(*self->block, pointer);
  while (barrier.phase == parity) {
    if (barrier.missing == 0) land_transfers(barrier);
    if (barrier.phase == parity) sleep_in(barrier.waiting, "wait on a barrier");
  }
}

void copy_bytes(const void* to, const void* from, int bytes, void* barrier) {
  if (bytes <= 0 || (reinterpret_cast<uintptr_t>(from) | bytes) % 16) {
    fault("a bulk copy cannot take %d bytes from %p", bytes, from);
  }
  touch(from);
  touch(static_cast<const char*>(from) + bytes - 1);
  Transfer transfer = {};
  transfer.to = checked_address(to, bytes, 16);
  transfer.bytes = bytes;
  transfer.from = from;
  start(transfer, *self->block, barrier);
}

void copy_box(void* to, const void* map, void* barrier, const int* coordinates, int rank) {
  start(tensor_transfer(to, map, TensorMap::kBoxes, rank, coordinates, rank), *self->block, barrier);
}

void copy_windows(void* to, const void* map, void* barrier, const int* coordinates) {
  const Transfer transfer = tensor_transfer(to, map, TensorMap::kWindows, 4, coordinates, 6);
  for (int axis = 0; axis < 2; ++axis) {
    const int position = coordinates[1 + axis], tap = coordinates[4 + axis];
    if (position < transfer.map.lower[axis] || position > last_window(transfer.map, axis)) {
      fault("the first window, at %d, is outside the bounding box", position);
    }
    if (tap < 0 || tap > 255) fault("a tap's offset of %d does not fit in 8 bits", tap);
  }
  start(transfer, *self->block, barrier);
}

void send(void* to, void* barrier, int rank, const float* values) {
  if (grid->cluster == 1) fault("it sent values, but was launched with no cluster");
  if (rank < 0 || rank >= grid->cluster) fault("its cluster has no block %d", rank);
  if (blocks[rank].live_threads == 0)
    fault("it sent values to block %d of its cluster, which has ended", rank);
  const int syncs = self->cluster_syncs;
  if (syncs == 0 || syncs <= barrier_in(blocks[rank], barrier).cluster_syncs_before) {
    fault("it sent values with no sync_cluster since their barrier was published");
  }
  Transfer transfer = {};
  transfer.to = checked_address(to, 16, 16);
  transfer.bytes = 16;
  std::copy_n(values, 4, transfer.values);
  start(transfer, blocks[rank], barrier);
}

}  // namespace emulator
