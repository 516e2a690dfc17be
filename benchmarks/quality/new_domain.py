"""DistilBERT SST-2 on product reviews, with 600 labelled rows and no train split.

python -m benchmarks.quality.new_domain
"""

import calibrant
from benchmarks.common.data import SST2_MODEL, rated
from benchmarks.common.timing import interval

if __name__ == "__main__":
    result = calibrant.compare(SST2_MODEL, **rated("amazonReviewSnippets"))
    scores = {name: result.results["methods"][name]["metrics"]["test"] for name in result.predictors}
    for name, found in sorted(scores.items(), key=lambda item: item[1]["nll"]["value"]):
        nll = interval(found["nll"])
        print(f"{name}: NLL {nll}, accuracy {found['accuracy']['value']:.4f}")
    gain = 1 - scores[result.selected]["nll"]["value"] / scores["quadratic"]["nll"]["value"]
    print(f"Selected {result.selected}: {gain:.1%} below quadratic.")
