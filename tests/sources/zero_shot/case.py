import calibrant
from tests.sources.cases import RULES, Job
from tests.tiny_models import tiny_classifier
from tests.training.samples import rows

OUTPUTS = ("contradiction", "neutral", "entailment")


def zero_shot(folder):
    model, test = tiny_classifier(folder, labels=OUTPUTS), rows(40, 1)
    asked = {"labels": "ant,bee,cow", "prompt": "is {label}"}
    result = calibrant.compare(
        model, **asked, val=rows(120), test=test, methods="stack", select="stack", **RULES
    )
    return Job(result, test, exports=False)


CASES = {"zero-shot-source": zero_shot}
