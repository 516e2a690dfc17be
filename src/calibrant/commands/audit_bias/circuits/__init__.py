"""Bias circuits by edge attribution patching, and their ablation."""
