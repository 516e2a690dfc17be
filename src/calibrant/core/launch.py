"""What `accelerate launch` and `torchrun` tell a process, read without importing torch."""

import os


def is_launched() -> bool:
    """Whether this process is one of several. A rank is a leftover unless there is a place to meet the others."""
    several = os.environ.get("WORLD_SIZE", "1") not in ("", "0", "1")
    return several and all(os.environ.get(name) for name in ("RANK", "MASTER_ADDR", "MASTER_PORT"))


def is_follower() -> bool:
    """Whether another process is the main one, which alone talks to the user."""
    return is_launched() and os.environ["RANK"] != "0"
