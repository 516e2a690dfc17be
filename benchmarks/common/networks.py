"""Small networks to calibrate, trained here in seconds."""

import torch
from torch import Tensor, nn


def trained_mlp(x: Tensor, y: Tensor, outputs: int, loss: nn.Module, *, steps: int, seed: int) -> nn.Module:
    """Two hidden layers of 50 units, trained with Adam on batches of 128."""
    torch.manual_seed(seed)
    network = nn.Sequential(
        nn.Linear(x.shape[1], 50), nn.ReLU(), nn.Linear(50, 50), nn.ReLU(), nn.Linear(50, outputs)
    )
    optimiser = torch.optim.AdamW(network.parameters(), 5e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    for rows in torch.randint(len(x), (steps, 128)):
        optimiser.zero_grad()
        loss(network(x[rows]), y[rows]).backward()
        optimiser.step()
        schedule.step()
    return network.eval()
