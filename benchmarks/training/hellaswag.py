"""The hub's GPT-2 on random HellaSwag items, against the published accuracies.

python -m benchmarks.training.hellaswag [--items 1000]
"""

import argparse
import math
import time

import calibrant
from benchmarks.common.data import DATA
from benchmarks.common.timing import interval

PUBLISHED = {"accuracy": 0.2859, "accuracy_normalised": 0.2955}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--items", type=int, default=1000)
    arguments = parser.parse_args()
    file = DATA / "hellaswag" / "hellaswag_val_full.txt"
    found = calibrant.hellaswag("openai-community/gpt2", file, items=arguments.items).results["hellaswag"]
    for key, published in PUBLISHED.items():
        errors = (found[key]["value"] - published) / math.sqrt(published * (1 - published) / found["items"])
        ours = interval(found[key])
        print(f"{key}: {ours}, published {published}: {errors:+.2f} standard errors")
    print(f"{found['items']:,} items in {time.process_time():.0f} s of CPU time")


if __name__ == "__main__":
    main()
