"""Scientific kernels in plain NumPy, each written from its mathematical definition as its users would.

They cover the kinds that NPBench and PolyBench have. Nothing in them is for doccc's sake.
"""

from models.zoo.kernels import dynamics, irregular, linear_algebra, solvers, stencils
from models.zoo.kernels.registry import KERNELS, Kernel

__all__ = ["KERNELS", "Kernel", "dynamics", "irregular", "linear_algebra", "solvers", "stencils"]
