"""Whether new rows differ from those that the predictor was tuned on."""

from calibrant.decisions.settings import RuleSettings


class Settings(RuleSettings):
    """There are none: every predictor watches for drift."""
