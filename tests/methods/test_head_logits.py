import pytest
import torch

from calibrant.methods.posterior.energy import head_logits


@pytest.mark.parametrize(("rows", "heads", "outputs"), [(3, 2, 9), (300, 1, 3), (300, 2, 8), (300, 2, 9)])
def test_logits_are_the_plain_product_whatever_the_shape(rows, heads, outputs):
    generator = torch.Generator().manual_seed(0)
    design, weights = (torch.randn(size, generator=generator) for size in ((rows, 5), (heads, outputs, 5)))
    torch.testing.assert_close(head_logits(design, weights), torch.einsum("rd,hkd->rhk", design, weights))
