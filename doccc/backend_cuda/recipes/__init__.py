"""The CUDA recipes. A region takes the first that suits it, and `rows` or `elements` always does."""

from doccc.backend_cuda.recipes.attention import FlashAttention
from doccc.backend_cuda.recipes.columns import Columns
from doccc.backend_cuda.recipes.deep import DeepTiles
from doccc.backend_cuda.recipes.elements import Elements
from doccc.backend_cuda.recipes.fft import Fft
from doccc.backend_cuda.recipes.float8 import Float8Tiles
from doccc.backend_cuda.recipes.gemv import Gemv
from doccc.backend_cuda.recipes.grouped import GpuGrouped
from doccc.backend_cuda.recipes.loops import Loops
from doccc.backend_cuda.recipes.packed import PackedTiles
from doccc.backend_cuda.recipes.packed_gemv import PackedGemv
from doccc.backend_cuda.recipes.recurrence import Recurrent
from doccc.backend_cuda.recipes.rows import Rows
from doccc.backend_cuda.recipes.scan import Compact, Scan
from doccc.backend_cuda.recipes.scatter import Scatter
from doccc.backend_cuda.recipes.sort import Sort
from doccc.backend_cuda.recipes.split_factors import SplitFactors
from doccc.backend_cuda.recipes.split_k import GpuSplitK
from doccc.backend_cuda.recipes.stationary import StationaryTiles
from doccc.backend_cuda.recipes.transposes import Transposes
from doccc.backend_cuda.recipes.unpacked import UnpackedTiles
from doccc.backend_cuda.recipes.warp import WarpTiles
from doccc.backend_cuda.recipes.warpgroup import WarpgroupTiles

RECIPES = (
    Loops,
    Sort,
    Scan,
    Compact,
    Scatter,
    Fft,
    Recurrent,
    FlashAttention,
    GpuGrouped,
    UnpackedTiles,
    PackedGemv,
    PackedTiles,
    Gemv,
    GpuSplitK,
    Float8Tiles,
    StationaryTiles,
    WarpgroupTiles,
    DeepTiles,
    SplitFactors,
    WarpTiles,
    Columns,
    Rows,
    Transposes,
    Elements,
)
