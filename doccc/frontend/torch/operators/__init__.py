"""The translations of ATen's operators, by family. Importing this package fills `TRANSLATIONS`.

An operator with no translation here is first decomposed by PyTorch into Core ATen operators.
"""

from doccc.frontend.torch.operators import arithmetic, indices, layers, tensors
from doccc.frontend.torch.operators.numbers import size_arithmetic

__all__ = ["MAY_RETURN_OPERAND", "REFUSED", "arithmetic", "indices", "layers", "size_arithmetic", "tensors"]

# These can return the very tensor that they were given, although their schemas do not say so.
MAY_RETURN_OPERAND = {"alpha_dropout", "dropout", "einsum", "feature_dropout", "type_as", "_unsafe_view"}

REFUSED = {
    operator: reason
    for reason, operators in {
        "it is control flow": "cond map_impl scan while_loop",
        "it updates its statistics; call eval() on the module": "_native_batch_norm_legit_functional",
        "it sorts": "kthvalue median median.dim sort sort.stable topk",
        "the data decide its size": "masked_select nonzero repeat_interleave.Tensor _unique2",
        "it is random": "bernoulli bernoulli.p multinomial rand rand_like randint randn randn_like randperm",
    }.items()
    for operator in operators.split()
}
