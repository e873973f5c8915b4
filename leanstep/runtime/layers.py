"""Which of a model's weights are the matrices of its hidden layers."""

from typing import Any

from torch import Tensor, nn


def hidden_matrices(model: Any) -> list[Tensor]:
    """All but those of embeddings and of the output layer. Muon updates these, and quantizers shrink them."""
    layers = [module for module in model.modules() if any(True for _ in module.parameters(recurse=False))]
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    outer = [m for m in layers if isinstance(m, nn.Embedding | nn.EmbeddingBag)] + (
        [head] if head else layers[-1:]
    )
    excluded = {parameter for module in outer for parameter in module.parameters()}
    return [weight for weight in model.parameters() if weight.dim() == 2 and weight not in excluded]
