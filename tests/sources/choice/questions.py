import random

import pandas as pd

WORDS = ["red", "tall", "a cat", "blue sky", "no", "seven"]


def questions(count, seed, sizes=(2, 3, 4)):
    rng = random.Random(seed)
    options = [rng.sample(WORDS, rng.choice(sizes)) for _ in range(count)]
    return pd.DataFrame(
        {
            "question": [f"{'so ' * rng.randrange(4)}which {seed}-{row}?" for row in range(count)],
            "options": options,
            "answer": [rng.randrange(len(row)) if rng.random() < 0.5 else 0 for row in options],
        }
    )
