"""The numbers that the compiler shares with the kernels and the engine. Their home is doccc/constants.h."""

import re
from pathlib import Path

INCLUDE = Path(__file__).parent / "include"

_HEADER = (INCLUDE / "doccc" / "constants.h").read_text(encoding="utf-8")
_VALUES = {name: int(value) for name, value in re.findall(r"constexpr int (\w+) = (\d+);", _HEADER)}

HOPPER = _VALUES["kHopper"]
HOPPER_SHARED_BYTES = _VALUES["kHopperSharedBytes"]
RESERVED_SHARED_BYTES = _VALUES["kReservedSharedBytes"]
BUFFER_ALIGNMENT = _VALUES["kBufferAlignment"]
SHARED_TILE_ALIGNMENT = _VALUES["kSharedTileAlignment"]
BARRIER_BYTES = _VALUES["kBarrierBytes"]
CLUSTER_ROW_PADDING = _VALUES["kClusterRowPadding"]
SCAN_VECTOR = _VALUES["kScanVector"]
COMPACTION_VECTOR = _VALUES["kCompactionVector"]
PACKED_STRIP = _VALUES["kPackedStrip"]
PACKED_BARRIER_BYTES = _VALUES["kPackedBarrierBytes"]
PACKED_RUN = _VALUES["kPackedRun"]
PACKED_SLAB = _VALUES["kPackedSlab"]
PACKED_ROW_PADDING = _VALUES["kPackedRowPadding"]
SIDE_STREAMS = _VALUES["kSideStreamCount"]
FAULT_KERNEL_THREADS = _VALUES["kFaultKernelThreads"]
ALONE, LEADS, FOLLOWS = _VALUES["kAlone"], _VALUES["kLeads"], _VALUES["kFollows"]
