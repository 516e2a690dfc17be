"""Methods by splits, with intervals, the choice among them and the verdict."""
