import calibrant
from tests.sources.cases import RULES, Job
from tests.tiny_models import tiny_language_model
from tests.training.samples import rows

ASKING = {"prompt": "ant, bee or cow? {text}", "labels": "ant,bee,cow"}


def prompted(folder):
    test = rows(60, 1)
    result = calibrant.compare(
        tiny_language_model(folder), **ASKING, val=rows(200), test=test, methods="stack", **RULES
    )
    return Job(result, test, exports=False)


CASES = {"prompted-source": prompted}
