"""Time whole networks beside their peers, at equal precision.

The exit status is 1 if doccc failed a case or missed its tolerance.
"""

from models.harness import benchmark
from models.harness.cases import FRONT_ENDS, Case
from models.harness.trial_cpu import ONNX_RUNTIME, OPENVINO, CpuTrial
from models.harness.trial_cuda import MAX_AUTOTUNE, TORCH_COMPILE, CudaTrial

DEFAULT_CASES = {
    "cpu": """
        resnet18:fp32:1   resnet18:bf16:1   resnet18:fp32:32
        segformer:fp32:1  segformer:bf16:1
        resnet50:fp32:1
        bert:fp32:1       bert:bf16:1
        vit:fp32:1
    """,
    "cuda": """
        resnet18:fp16:1   resnet18:fp16:32  resnet18:tf32:1   resnet18:tf32:32
        segformer:fp16:1  segformer:fp16:8  segformer:tf32:1  segformer:tf32:16
        resnet50:fp16:1   resnet50:fp16:32
        bert:fp16:1       bert:fp16:32
        vit:fp16:1        vit:fp16:32
        segformer:default:1  bert:default:1  bert:default:32
    """,
}


def main() -> int:
    parser = benchmark.parser(__doc__, "MODEL[:PRECISION[:BATCH]]")
    add = parser.add_argument
    add(
        "--front-end",
        choices=FRONT_ENDS,
        default=None,
        help="default: what the peers read (cpu: onnx, cuda: torch)",
    )
    add("--max-autotune", action="store_true", help="cuda: also time that mode, and count the faster")
    arguments = parser.parse_intermixed_args()
    on_gpu = arguments.target == "cuda"
    if arguments.max_autotune and not on_gpu:
        parser.error("--max-autotune is for the cuda target")
    try:
        texts = arguments.cases or DEFAULT_CASES[arguments.target].split()
        cases = list(dict.fromkeys(Case.parse(arguments.target, text) for text in texts))
    except ValueError as error:
        parser.error(str(error))
    arguments.front_end = arguments.front_end or ("torch" if on_gpu else "onnx")
    modes = (TORCH_COMPILE, MAX_AUTOTUNE) if arguments.max_autotune else (TORCH_COMPILE,)
    trial, peers = (CudaTrial, modes) if on_gpu else (CpuTrial, (OPENVINO, ONNX_RUNTIME))
    return benchmark.exit_status(benchmark.run("bench", cases, trial, peers, arguments))
