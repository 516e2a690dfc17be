"""Requests that get no answer, in the words of text-embeddings-inference."""

_KINDS = {424: "Backend", 429: "Overloaded"}


class Refusal(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    @property
    def body(self) -> dict[str, str]:
        return {"error": str(self), "error_type": _KINDS.get(self.status, "Validation")}
