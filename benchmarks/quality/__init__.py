"""How good the selected method and the detector are."""
