"""A benchmark case on the GPU, beside torch.compile replayed as a CUDA graph."""

import copy
import time
from collections.abc import Callable
from statistics import median
from typing import TYPE_CHECKING, Any

from models.harness.accuracy import allow_tf32, eager_output
from models.harness.cases import Case
from models.harness.export import export
from models.harness.regions import Ceilings
from models.harness.trial import DOCCC, Engine, Settings, Trial

if TYPE_CHECKING:
    from torch import Tensor, nn

TORCH_COMPILE = "torch.compile"
MAX_AUTOTUNE = "max-autotune"

# Both modes are captured here by hand, which spares the peer Inductor's own bookkeeping for each replay.
MODES = {TORCH_COMPILE: "default", MAX_AUTOTUNE: "max-autotune-no-cudagraphs"}
HALF_TYPES = {"fp16": "float16", "bf16": "bfloat16"}


class CudaTrial(Trial):
    round_seconds = 0.05
    pause_seconds = 0.0

    def __init__(self, case: Case, settings: Settings) -> None:
        import torch

        torch.backends.cudnn.benchmark = True
        self.device = torch.cuda.get_device_name()
        self.dtype = getattr(torch, HALF_TYPES.get(case.precision, "float32"))
        super().__init__(case, settings)
        torch.cuda.empty_cache()  # Every case's worker shares the one card.

    def load(self) -> None:
        from models.zoo import networks
        from models.zoo.spellings import spellings_of

        case = self.case
        self.network, examples = networks.MODELS[case.model](case.batch)
        self.weights = self.network.weights
        self.spellings = spellings_of(case.model, self.network)
        if self.settings.front_end == "torch":
            self.source = (self.network, examples)
        else:
            self.source = (export(case.model, case.batch).path("onnx"),)
        self.inputs = tuple(x.cuda() for x in examples)
        self.reference = eager_output(copy.deepcopy(self.network).cuda(), self.inputs)

    def make_peer(self, name: str, model: "nn.Module") -> Engine:
        import torch

        allow_tf32(self.case.precision)
        network = copy.deepcopy(model).to("cuda", self.dtype, memory_format=torch.channels_last)
        inputs = tuple(
            x.to(self.dtype).contiguous(memory_format=torch.channels_last) if x.dim() == 4 else x
            for x in self.inputs
        )
        return Replay(self.compiled(network, name), inputs)

    def compiled(self, network: "nn.Module", peer: str) -> Any:
        import torch
        from torch._inductor import config

        config.freezing = True  # Set globally, as Dynamo reads it before Inductor's own options apply.
        return torch.compile(network, mode=MODES[peer], dynamic=False)

    def to_numpy(self, output: Any) -> Any:
        return output.float().contiguous().cpu().numpy()

    def seconds_per_call(self, engine: Engine, calls: int) -> float:
        """Events around back-to-back calls. An engine whose host side cannot keep up pays for that too."""
        import torch

        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda.synchronize()
        start.record()
        for _ in range(calls):
            engine()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3 / calls

    def host_seconds(self) -> float | None:
        import torch

        engine, times = self.engines[DOCCC], []
        for _ in range(20):
            for _ in range(10):  # Short bursts, so that no call waits for room in the driver's queue.
                start = time.perf_counter()
                engine()
                times.append(time.perf_counter() - start)
            torch.cuda.synchronize()
        return median(times)

    def ceilings(self) -> Ceilings:
        import torch

        def best(engine: Engine) -> float:
            return min(self.seconds_per_call(engine, 3) for _ in range(4))

        allow_tf32(self.case.precision)
        matrix = torch.randn(8192, 8192, device="cuda", dtype=self.dtype)
        source = torch.randn(1 << 28, device="cuda")
        duplicate = torch.empty_like(source)
        flops = 2 * 8192**3 / best(lambda: matrix @ matrix.T)
        return Ceilings(flops, 2 * source.nbytes / best(lambda: duplicate.copy_(source)))


class Replay:
    """One call of a module, captured as a CUDA graph."""

    def __init__(self, module: Callable[..., Any], inputs: "tuple[Tensor, ...]") -> None:
        import torch

        # The graph holds bare addresses, so whatever owns that memory must live as long as it does.
        self.owners = (module, inputs)
        self.graph = torch.cuda.CUDAGraph()
        stream = torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.no_grad():
            with torch.cuda.stream(stream):
                for _ in range(3):  # Compiling and autotuning happen here; neither can be captured.
                    module(*inputs)
            torch.cuda.synchronize()
            with torch.cuda.graph(self.graph, stream=stream):
                self.output = module(*inputs)
        torch.cuda.synchronize()

    def __call__(self) -> Any:
        self.graph.replay()
        return self.output
