"""Out-of-distribution detection: score each layer against references, then aggregate over layers."""
