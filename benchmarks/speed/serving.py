"""One text at a time, loading, and `serve`, beside the Transformers pipeline on Banking77.

    python -m benchmarks.speed.serving latency|loading|throughput|soak [DIR ...]

Without a DIR, it fits the default predictor, and one with early exit. The contestants take turns, and each round's
ratio is taken. The clients share the machine with the servers, which listen on 127.0.0.1 alone.
"""

import asyncio
import compileall
import json
import socket
import statistics
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pandas as pd

import calibrant
from benchmarks.common import WORK
from benchmarks.common.data import reference
from benchmarks.common.timing import ratio, require, table, timed

ROUNDS, CLIENTS, SOAK = 5, 32, 10_000
FILES = reference("banking77")
TEXTS = pd.read_csv(FILES["test"]).iloc[:, 0].sample(frac=1, random_state=0).tolist()
OPEN_PIPELINE = f"""import transformers
run = transformers.pipeline("text-classification", {str(FILES["model"])!r}, device="cpu", dtype="float32")
"""
# The same handler on FastAPI's threads and on its loop. It gives only the top label, which costs least.
PLAIN_SERVER = """import sys, fastapi, uvicorn
app = fastapi.FastAPI()
@app.post("/threads")
def threads(body: dict):
    return run(body["inputs"])
@app.post("/loop")
async def loop(body: dict):
    return run(body["inputs"])
uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[-1]), log_level="warning")
"""
BAD = [
    *[
        (b'{"inputs": ', 422),
        (b'{"inputs": ["a pair", "of texts"]}', 422),
        (b'{"inputs": {"text": null}}', 422),
    ]
    * 16,
    (json.dumps({"inputs": "a long text " * 300, "truncate": False}).encode(), 422),
    (json.dumps({"inputs": "x" * 2_000_001}).encode(), 413),
]


def predictors() -> list[str]:
    folders = {WORK / "serving/default": {}, WORK / "serving/early-exit": {"early_exit": 0.99}}
    for folder, options in folders.items():
        if not folder.exists():
            splits = {name: FILES[name] for name in ("train", "val")}
            calibrant.fit(FILES["model"], "stack", **splits, **options).save(folder)
    return list(map(str, folders))


def against_first(header: list[str], figures: dict[str, list[float]], style: str) -> str:
    base = next(iter(figures.values()))
    rows = [[name, format(statistics.median(own), style), ratio(own, base)] for name, own in figures.items()]
    return table([*header, "Against the first"], rows)


def latency(folders: list[str]) -> str:
    import transformers

    pipeline = transformers.pipeline(
        "text-classification", str(FILES["model"]), device="cpu", dtype="float32"
    )
    contestants = {"pipeline": pipeline} | {one: calibrant.load(one, device="cpu").predict for one in folders}
    times: dict[str, list[float]] = {name: [] for name in contestants}
    for start in range(0, 60 * (ROUNDS + 1), 60):
        for name, run in contestants.items():
            spent = [timed(run, [text])[1] for text in TEXTS[start : start + 60]]
            times[name] += [1000 * statistics.mean(spent)] * bool(start)  # The first round is a warm-up.
    return against_first(["One text", "ms"], times, ".1f")


def loading(folders: list[str]) -> str:
    """In a new process, from its first import until it has loaded, and until it has answered one text."""
    compileall.compile_dir(Path(calibrant.__file__).parent, quiet=1)  # As an installation does.
    ours = f"import calibrant\nrun = calibrant.load({folders[0]!r}, device='cpu').predict\n"
    lap = "print(time.perf_counter() - start)\n"
    times: dict[str, list[list[float]]] = {"pipeline": [], "calibrant": []}
    for _ in range(ROUNDS):
        for name, opening in zip(times, (OPEN_PIPELINE, ours), strict=True):
            code = f"import time\nstart = time.perf_counter()\n{opening}{lap}run([{TEXTS[0]!r}])\n{lap}"
            printed = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout
            times[name].append(list(map(float, printed.split())))
    return "\n\n".join(
        against_first(
            [words, "Seconds"], {name: [one[at] for one in own] for name, own in times.items()}, ".1f"
        )
        for at, words in enumerate(("Loading", "Loading and one text"))
    )


@contextmanager
def server(*arguments: str) -> Iterator[int]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with subprocess.Popen([sys.executable, *arguments, str(port)]) as process:
        try:
            for _ in range(1200):
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0 or process.poll() is not None:
                        break
                time.sleep(0.1)
            yield port
        finally:
            process.terminate()


def send(port: int, route: str, bodies: list[bytes], method: str = "POST") -> list[tuple[int, bytes]]:
    """Each client keeps one connection, and sends its next request as soon as it has a reply."""
    waiting, replies = iter(enumerate(bodies)), {}

    async def client() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        for number, body in waiting:
            head = f"{method} {route} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
            writer.write(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
            head = (await reader.readuntil(b"\r\n\r\n")).decode().lower()
            size = int(head.partition("content-length:")[2].split()[0])
            replies[number] = int(head.split()[1]), await reader.readexactly(size)
        writer.close()

    async def everyone() -> None:
        await asyncio.wait_for(asyncio.gather(*(client() for _ in range(CLIENTS))), 300)

    asyncio.run(everyone())
    return [replies[number] for number in range(len(bodies))]


def asking(text: str) -> bytes:
    return json.dumps({"inputs": text}).encode()


def metric(port: int, name: str) -> float:
    lines = send(port, "/metrics", [b""], "GET")[0][1].decode().splitlines()
    return next(float(line.split()[1]) for line in lines if line.startswith(f"{name} "))


def throughput(folders: list[str]) -> str:
    with ExitStack() as stack:
        plain = stack.enter_context(server("-c", OPEN_PIPELINE + PLAIN_SERVER))
        routes = {f"FastAPI and the pipeline, {way}": (plain, f"/{way}") for way in ("threads", "loop")}
        for folder in folders:
            routes[folder] = (
                stack.enter_context(server("-m", "calibrant", "serve", folder, "--port")),
                "/predict",
            )
        rates: dict[str, list[float]] = {name: [] for name in routes}
        for start in range(0, 320 * (ROUNDS + 1), 320):
            bodies = list(map(asking, TEXTS[start : start + (320 if start else 64)]))
            for name, place in routes.items():
                replies, spent = timed(send, *place, bodies)
                require(all(status == 200 for status, _ in replies), f"{name} failed a request.")
                rates[name] += [len(bodies) / spent] * bool(start)
    best = max(list(rates)[:2], key=lambda name: sum(rates[name]))
    return against_first([f"{CLIENTS} clients", "Requests a second"], {best: rates[best]} | rates, ".0f")


def soak(folders: list[str]) -> str:
    """Every tenth request is bad. Each good one must get what `predict` gives for its own text."""
    texts = TEXTS[:997]
    wanted = calibrant.load(folders[0]).predict(texts).to_dict("records")
    statuses, memory, worst = Counter[int](), [], 0.0
    with server("-m", "calibrant", "serve", folders[0], "--port") as port:
        for start in range(0, SOAK, 1000):
            numbers = range(start, start + 1000)
            asked = [(asking(texts[n % 997]), 200) if n % 10 else BAD[n // 10 % len(BAD)] for n in numbers]
            replies = send(port, "/predict", [body for body, _ in asked])
            for number, (_, due), (status, reply) in zip(numbers, asked, replies, strict=True):
                require(status == due, f"Request {number} got {status}, not {due}.")
                statuses[status] += 1
                for entry in json.loads(reply) if status == 200 else ():
                    worst = max(worst, abs(entry["score"] - wanted[number % 997][f"p_{entry['label']}"]))
            memory.append(metric(port, "process_resident_memory_bytes") / 1e6)
    require(worst < 1e-3, f"A reply differs from its own text's prediction by {worst:.1e}.")
    return (
        f"Replies by status: {dict(statuses)}. No probability differs from `predict` by more than {worst:.0e}. "
        f"Memory after each thousand, in MB: {', '.join(f'{size:.0f}' for size in memory)}."
    )


if __name__ == "__main__":
    part = {one.__name__: one for one in (latency, loading, throughput, soak)}[sys.argv[1]]
    print(part(sys.argv[2:] or predictors()))
