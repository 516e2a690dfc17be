import calibrant
from tests.sources.cases import RULES, Job
from tests.sources.endpoint.mock import Mock
from tests.training.samples import rows


def endpoint(folder):
    server, test = Mock(), rows(40, 1)  # It serves until the tests end.
    result = calibrant.compare(
        "toy", endpoint=server.url, val=rows(100), test=test, methods="vector", **RULES
    )
    return Job(result, test, load={"endpoint": server.url}, exports=False)


CASES = {"endpoint-source": endpoint}
