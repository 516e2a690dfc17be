"""The audits of bias, errors and tempering."""
