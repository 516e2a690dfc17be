"""Rows as features alone, with no scores of their own."""
