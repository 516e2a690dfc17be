import torch

from calibrant.models import TextInputs, tensor_rows

TEXTS = TextInputs(
    [
        "a fine film",
        "dull",
        "the plot wanders, but i stayed",
        "so so",
        "a fine films",
        "bad!",
        "a poor film!!",
    ]
)


def rows(data):
    return tensor_rows(data, "val", labelled=None)[0]


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def seeded(build, seed=0):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return build()


def close(actual, expected, tolerance=2e-5):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


class Wired(torch.nn.Module):
    """A module of named parts, whose forward is `function(self, x)`."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)
