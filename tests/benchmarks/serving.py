"""Times `tfl serve` over the loopback address, and tries to wear it out.

    python tests/benchmarks/serving.py embeddings [--words 5,20] [-- FLAGS OF SERVE]
    python tests/benchmarks/serving.py chats [-- FLAGS OF SERVE]
    python tests/benchmarks/serving.py soak [--requests 50000]

`embeddings` asks for one text's all-MiniLM-L6-v2 vector at a time, from one client and from sixteen. The peer is
onnxruntime behind aiohttp, at the quicker of one request on all cores and one request on each core. `chats` streams
eight answers of SmolLM2 at once; language_model.py has llama.cpp's figure. The clients share the machine's cores.
`soak` checks every answer of a trained table, among malformed requests, dropped connections and a new model.
"""

import argparse
import asyncio
import base64
import contextlib
import csv
import json
import multiprocessing
import os
import random
import socket
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import aiohttp
import numpy as np
from aiohttp import web
from hardware import print_devices

sys.path.insert(0, str(Path(__file__).parents[1]))
from support import tfl_process
from support.servers import serving

WORDS = "the old harbour town has a market where people buy fish bread and flowers every morning before work".split()  # noqa: SIM905
CORES = len(os.sched_getaffinity(0))


def serve_peer(listener, workers):
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = CORES // workers
    session = onnxruntime.InferenceSession(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), settings)
    tokenizer = Tokenizer.from_file(hf_hub_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json"))
    tokenizer.no_padding()
    threads = ThreadPoolExecutor(workers)

    def embed(text):
        ids = np.array([tokenizer.encode(text).ids])
        (hidden,) = session.run(None, {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0})
        mean = hidden[0].mean(0)
        return base64.b64encode((mean / np.linalg.norm(mean)).data).decode()

    async def handle(request):
        vector = await asyncio.get_running_loop().run_in_executor(threads, embed, (await request.json())["input"])
        return web.json_response({"data": [{"embedding": vector}]})

    app = web.Application()
    app.add_routes([web.post("/v1/embeddings", handle)])
    web.run_app(app, sock=listener, print=None, access_log=None)


@contextlib.contextmanager
def peer(workers):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        process = multiprocessing.get_context("spawn").Process(target=serve_peer, args=(listener, workers))
        process.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            process.kill()


async def embed_all(url, texts, clients):
    """Requests a second, their median time in ms, and the vectors."""
    waiting, times, vectors = list(enumerate(texts)), [], {}

    async def client(session):
        while waiting:
            (number, text), start = waiting.pop(), time.perf_counter()
            async with session.post(f"{url}/v1/embeddings", json={"input": text, "encoding_format": "base64"}) as reply:
                vectors[number] = (await reply.json())["data"][0]["embedding"]
            times.append(time.perf_counter() - start)

    async with aiohttp.ClientSession() as session:
        start = time.perf_counter()
        await asyncio.gather(*(client(session) for _ in range(clients)))
    rate = len(texts) / (time.perf_counter() - start)
    return rate, 1000 * np.median(times), [np.frombuffer(base64.b64decode(vectors[i]), "f4") for i in sorted(vectors)]


def embeddings(arguments):
    least, most = map(int, arguments.words.split(","))
    draw = random.Random(0)
    texts = [" ".join(draw.choices(WORDS, k=draw.randint(least, most))) for _ in range(500)]
    model = "hf:sentence-transformers/all-MiniLM-L6-v2"
    with serving(model, *arguments.flags) as ours, peer(1) as one, peer(CORES) as several:
        sides, rates, medians, vectors = [ours.url, one, several], [], [], {}
        for _ in range(4):
            for url in sides:
                time.sleep(0.3)  # Thread pools spin for a while after their last job.
                medians.append(asyncio.run(embed_all(url, texts[:100], 1))[1])
                rate, _, vectors[url] = asyncio.run(embed_all(url, texts, 16))
                rates.append(rate)
        rates, medians = np.reshape(rates, (-1, 3)).max(0), np.reshape(medians, (-1, 3)).min(0)
        print(f"largest difference: {np.abs(np.subtract(vectors[ours.url], vectors[one])).max():.1g}")
        print(f"16 clients, requests/s: {rates.round()}, ratio {rates[0] / rates[1:].max():.2f}")
        print(f"1 client, median ms: {medians.round(2)}, ratio {medians[1:].min() / medians[0]:.2f}")


async def chat_all(url, turn):
    """Tokens a second, from when all eight have begun."""

    async def client(session, number):
        words = " ".join(random.Random(f"{turn} {number}").choices(WORDS, k=90))
        body = {"messages": [{"role": "user", "content": f"{words}\nWrite a long story about that."}]}
        async with session.post(f"{url}/v1/chat/completions", json=body | {"max_tokens": 72, "stream": True}) as reply:
            return [time.perf_counter() async for line in reply.content if line.startswith(b"data: {")]

    async with aiohttp.ClientSession() as session:
        arrivals = await asyncio.gather(*(client(session, number) for number in range(8)))
    begun = max(times[0] for times in arrivals)
    later = [when for times in arrivals for when in times if when > begun]
    return len(later) / (max(later) - begun)


def chats(arguments):
    with serving("hf:HuggingFaceTB/SmolLM2-135M-Instruct", *arguments.flags) as server:
        print(f"eight chats, tokens/s: {max(asyncio.run(chat_all(server.url, turn)) for turn in range(4)):.0f}")


def is_right(rows, numbers, expected):
    pairs = list(zip(rows, (expected[number] for number in numbers), strict=True))
    return all(a["answer"] == b["answer"] and abs(a["confidence"] - b["confidence"]) < 1e-5 for a, b in pairs)


async def soak_all(server, records, versions, count, halfway):
    waiting, path, seen = list(range(count))[::-1], f"{server.model}:predict", [0, 0]
    malformed = [b"{", b"[]", b'{"instances": [5]}', b'{"instances": [{"island": "Dream"}]}', b"[" * 5000, b"\xff"]

    async def drop(data):
        _, writer = await asyncio.open_connection("127.0.0.1", server.port)
        writer.write(data)
        await writer.drain()
        writer.close()

    async def client(session):
        while waiting:
            draw = random.Random(number := waiting.pop())
            numbers = draw.choices(range(len(records)), k=draw.choice([1, 1, 1, 2, 7, 40]))
            body, kind = json.dumps({"instances": [records[i] for i in numbers]}).encode(), draw.random()
            if number % (count // 10) == 0:
                memory, compiled = map(server.metric, ("process_resident_memory_bytes", "tfl_compilations_total"))
                print(f"{number:,} requests: {memory / 2**20:.0f} MiB, {compiled:.0f} compilations", flush=True)
            if number == count * 45 // 100:
                halfway()
            if kind < 0.05:
                head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n".encode()
                await drop((head + body)[: draw.choice([None, 20, -5])])
                continue
            async with session.post(server.url + path, data=draw.choice(malformed) if kind < 0.15 else body) as reply:
                assert reply.status == (400 if kind < 0.15 else 200), await reply.text()
                if kind >= 0.15:
                    rows = (await reply.json())["predictions"]
                    seen[[is_right(rows, numbers, expected) for expected in versions].index(True)] += 1

    async with aiohttp.ClientSession() as session:
        await asyncio.gather(*(client(session) for _ in range(16)))
    return seen


def soak(arguments):
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        tfl_process("new", "table")
        for name, epochs in (("old", 2), ("new", 20)):
            assert tfl_process("train", "table/table.yaml", "--out", name, "--epochs", epochs).code == 0
        records = list(csv.DictReader(Path("table/penguins.csv").read_text().splitlines()))
        versions = [tfl_process("predict", name, "table/penguins.csv", "--json").lines for name in ("old", "new")]
        os.symlink("old", "model"), os.symlink("new", "next")
        with serving("model", *arguments.flags) as server:
            start = time.perf_counter()
            seen = asyncio.run(
                soak_all(server, records, versions, arguments.requests, lambda: os.replace("next", "model"))
            )
            print(f"right answers of each model: {seen}, in {time.perf_counter() - start:.0f} s")
            print(f"in hand: {server.metric('tfl_requests_in_hand'):.0f}; the log: {server.log!r}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", choices=["embeddings", "chats", "soak"])
    parser.add_argument("flags", nargs="*")
    parser.add_argument("--words", default="5,20", help="the least and the most of a text")
    parser.add_argument("--requests", type=int, default=50_000)
    arguments = parser.parse_args()
    print_devices()
    {"embeddings": embeddings, "chats": chats, "soak": soak}[arguments.job](arguments)


if __name__ == "__main__":
    main()
