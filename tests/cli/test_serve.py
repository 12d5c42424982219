"""`tfl serve` gives the command line's answers over HTTP. Each test starts a real server, and asks it many things."""

import base64
import csv
import json
import shutil
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import openai
import pytest
from language_model_answers import CHATS, FIXTURE, GENERATION, TEXTS

from support import tfl_process, tiny_encoders, tiny_generators, tiny_image_models
from support.servers import serving, wait_until
from support.tiny_encoders import assert_alike
from support.tiny_language_models import write_language_model
from tfl import api

NUMPY = ("--device", "numpy")
ENDLESS = {"min_new_tokens": 10**5, "max_new_tokens": 10**5}


def together(function, items):
    with ThreadPoolExecutor(len(items)) as threads:
        return list(threads.map(function, items))


def b64(path):
    return {"b64": base64.b64encode(Path(path).read_bytes()).decode()}


@pytest.fixture
def penguins(tfl):
    """The records of a table, and a model of it in `run`."""
    tfl("new", "table")
    assert tfl("train", "table/table.yaml", "--out", "run", "--epochs", 2, *NUMPY).code == 0
    return list(csv.DictReader(Path("table/new_penguins.csv").read_text().splitlines()))


def test_a_table(tfl, penguins):
    expected = tfl("predict", "run", "table/new_penguins.csv", "--json").lines
    with serving("run", *NUMPY) as server:
        assert server.ask("/health")[:2] == (200, {"status": "AVAILABLE"})
        assert server.ask(server.model).body["model_version_status"][0]["state"] == "AVAILABLE"
        about = server.ask(f"{server.model}/versions/1/metadata").body["metadata"]
        numbers = about["signature_def"]["signature_def"]["serving_default"]["inputs"]["numbers"]
        assert (numbers["dtype"], [axis["size"] for axis in numbers["tensor_shape"]["dim"]]) == (
            "DT_FLOAT",
            ["-1", "4"],
        )
        assert_alike(server.predict(penguins), expected)
        columns = {name: [record[name] for record in penguins] for name in about["columns"]}
        outputs = server.ask(f"{server.model}:predict", {"inputs": columns}).body["outputs"]
        assert outputs["answer"] == [row["answer"] for row in expected]

        tensors = {"numbers": [[40, 18, 190, 3700]], "categories": [[1, 0]]}
        (row,) = server.predict([{name: values[0] for name, values in tensors.items()}])
        assert_alike(row["confidence"], float(api.load("run").run(tensors)["confidence"][0]))

        # Beside others in a step, a missing column would be a gap, and a failed check would fail them all.
        lacking = {name: cell for name, cell in penguins[0].items() if name != "island"}
        bad = [
            lacking,
            {"numbers": [40, 18, 190, 3700], "categories": [1, 0.5]},
            {"numbers": [float("nan")] * 4, "categories": [0, 0]},
        ]
        answers = together(server.predict, [[one] for one in [*penguins, *bad] * 3])
        for start in range(0, len(answers), len(penguins) + len(bad)):
            *good, column, fraction, nan = answers[start : start + len(penguins) + len(bad)]
            assert_alike([row for (row,) in good], expected)
            assert "no column called island" in column and "0.5" in fraction and "NaN" in nan
        assert "instance 2 has no column called island" in server.predict([penguins[0], lacking])
        assert_alike(server.predict([penguins[0] | {"note": 1}, penguins[1]]), expected[:2])
        assert "where training had numbers" in server.predict([penguins[0] | {"body_mass_g": True}])
        # What one request proves about its decimal mark settles nothing for another.
        unmarked = penguins[0] | {"bill_length_mm": 44, "bill_depth_mm": 19, "flipper_length_mm": 196}
        masses = [[unmarked | {"body_mass_g": mass}] for mass in ("3,800.5", "3,750", "3,5", "3,750") * 3]
        for error in together(server.predict, masses)[1::2]:
            assert error.endswith("could be thousands or a fraction; write it as a plain number")
        assert "Torgersen" not in server.log + server.ask("/metrics").body


def test_what_is_refused(penguins):
    with serving("run", *NUMPY, "--max-body", 1, "-v", env={"TFL_API_KEY": "sesame"}) as server:
        key, predict = {"Authorization": "Bearer sesame"}, f"{server.model}:predict"
        good = {"instances": penguins[:1]}
        cases = [
            (200, "predictions", predict, good, key),
            (200, "AVAILABLE", "/health", None, {}),
            (401, "key", predict, good, {"Authorization": "Bearer sesam"}),
            (401, "invalid_api_key", "/metrics", None, {}),
            (403, "Host", predict, good, key | {"Host": "localhost.example.org"}),
            (403, "other sites", predict, good, key | {"Origin": "http://example.org"}),
            (404, "only the model run", "/v1/models/secret:predict", good, key),
            (404, "only version 1", f"{server.model}/versions/2:predict", good, key),
            (404, "Not Found", "/secret", None, key),
            (400, "not valid JSON", predict, b'{"secret', key),
            (400, "either instances or inputs", predict, {}, key),
            (400, "no examples", predict, {"instances": []}, key),
            (400, "nested deeper", predict, b'{"instances": %s}' % (b"[" * 40 + b"]" * 40), key),
            (400, "nested deeper", predict, b"[" * 10**5, key),
            (400, "secret", predict, {"instances": [penguins[0] | {"body_mass_g": "secret"}]}, key),
            (400, "no language model", "/v1/completions", {"prompt": "secret"}, key),
            (413, "1,025 examples", predict, {"instances": [{}] * 1025}, key),
            (413, "1 MiB", predict, b"", key | {"Content-Length": str(2**20 + 1)}),
            (415, "Content-Encoding", predict, good, key | {"Content-Encoding": "gzip"}),
        ]
        for status, words, *request in cases:
            reply = server.ask(*request)
            assert reply.status == status and words in json.dumps(reply.body), reply
            assert not any(name.startswith("Access-Control") for name in reply.headers)
        with socket.create_connection(("127.0.0.1", server.port)) as raw:
            raw.sendall(b"secret\r\n\r\n")
            assert b"400" in raw.recv(99)
        assert ":predict 200" in server.log and "secret" not in server.log


def test_other_addresses_need_a_key_and_a_taken_port_is_named(tfl):
    outcome = tfl("serve", "g.yaml", "--host", "0.0.0.0")
    assert outcome.code == 2 and "TFL_API_KEY" in outcome.err
    with socket.create_server(("127.0.0.1", 0)) as taken:
        outcome = tfl_process("serve", "g.yaml", "--port", taken.getsockname()[1])
    assert outcome.code == 1 and "already in use" in outcome.err
    outcome = tfl_process("serve", "g.yaml", "--port", 0)
    assert outcome.code == 1 and "g.yaml" in outcome.err


def test_it_moves_to_a_new_model_and_keeps_the_old_one_if_that_is_damaged(tfl, penguins):
    with serving("run", *NUMPY, "--keep", "tag") as server:
        first = server.predict(penguins)
        assert tfl("train", "table/table.yaml", "--out", "run", "--epochs", 9, "--resume", *NUMPY).code == 0
        wait_until(lambda: server.metric("tfl_model_version") == 2)
        second = tfl("predict", "run", "table/new_penguins.csv", "--keep", "tag", "--json").lines
        assert first[0]["confidence"] != second[0]["confidence"]
        assert_alike(server.predict(penguins), second)
        Path("run/model.safetensors").write_text("The checkpoint counts, and this does not.")
        wait_until(lambda: "keeping version 2 of run, since it is not loaded from" in server.log)
        shutil.rmtree("run/checkpoints")
        Path("run/model.safetensors").write_text("damaged")
        wait_until(lambda: "keeping version 2 of run, since the new one does not load" in server.log)
        shutil.rmtree("run")
        wait_until(lambda: "run does not exist" in server.log)
        assert_alike(server.predict(penguins), second)


def test_pictures_come_as_bytes_and_never_as_paths(tfl):
    tiny_image_models.write_case("vit", "vit")
    paths = tiny_image_models.write_pictures("pictures")
    rows = tfl("predict", "vit", "pictures", "--json", *NUMPY).lines
    expected = [{"label": row["label"], "score": row["score"]} for row in rows]
    with serving("vit", *NUMPY) as server:
        assert_alike(server.predict(list(map(b64, paths))), expected)
        assert_alike([row for (row,) in together(server.predict, [[{"image": b64(p)}] for p in paths])], expected)
        for instance in (str(Path(paths[0]).absolute()), {"path": str(paths[0])}, {"path": "upload-1.png"}):
            assert "cannot name a file" in server.predict([instance])
        assert "cannot name a file" in server.predict([b64(paths[0]), {"path": str(paths[0])}])
        assert '{"b64": ' in server.predict([b64(paths[0])["b64"]])
        assert "the picture upload 1 is damaged" in server.predict([b64("vit/config.json")])
        assert "not base64" in server.predict([{"b64": "?"}])


@pytest.mark.parametrize("device", ["numpy", pytest.param("cpu", marks=pytest.mark.slow)])
def test_embeddings(folder, device):
    tiny_encoders.write_case("mpnet", "mpnet embedding")
    texts = tiny_encoders.TEXTS
    with pytest.warns(UserWarning, match="cut"):
        expected = [row["embedding"] for row in api.load("mpnet", device="numpy").predict(texts)]
    with serving("mpnet", "--device", device) as server:
        client, compiled = server.openai(), server.metric("tfl_compilations_total")
        assert [model.id for model in client.models.list()] == [client.models.retrieve("mpnet").id]
        for form in ({}, {"encoding_format": "float"}):
            reply = client.embeddings.create(model="mpnet", input=texts, **form)
            assert_alike([entry.embedding for entry in reply.data], expected)
            assert reply.usage.prompt_tokens > 20 and "cut 1 text" in reply.warnings[0]
        assert_alike([row["embedding"] for (row,) in together(server.predict, [[t] for t in texts * 5])], expected * 5)
        for _ in range(20):
            assert_alike(server.predict(texts[:1]), [{"embedding": expected[0]}])
        assert server.metric("tfl_compilations_total") == compiled
        for wrong in ({"input": [[1, 2]]}, {"input": "a", "dimensions": 3}):
            with pytest.raises(openai.BadRequestError):
                client.embeddings.create(model="mpnet", **wrong)
        with pytest.raises(openai.NotFoundError):
            client.embeddings.create(model="other", input="a")


@pytest.mark.parametrize("device", ["numpy", pytest.param("cpu", marks=pytest.mark.slow)])
def test_speech(tfl, device):
    tiny_generators.write_case("whisper", "whisper")
    tiny_generators.write_sounds("sounds")
    with serving("whisper", "--device", device) as server:
        audio, compiled = server.openai().audio, server.metric("tfl_compilations_total")
        for name, flags, options in [("stereo.wav", [], {}), ("short.wav", ["--language", "de"], {"language": "de"})]:
            expected = tfl("predict", "whisper", sound := Path("sounds", name), "--json", *NUMPY, *flags).json["answer"]
            assert audio.transcriptions.create(model="whisper", file=sound, **options).text == expected
        assert (
            audio.transcriptions.create(model="whisper", file=sound, response_format="text", **options)
            == expected + "\n"
        )
        assert server.predict([b64(sound)]) == [
            {"answer": audio.transcriptions.create(model="whisper", file=sound).text}
        ]
        assert server.metric("tfl_compilations_total") == compiled
        for wrong in (
            {"file": b"no sound"},
            {"file": sound, "prompt": "Hi"},
            {"file": sound, "response_format": "srt"},
        ):
            with pytest.raises(openai.BadRequestError):
                audio.transcriptions.create(model="whisper", **wrong)


@pytest.mark.filterwarnings("ignore:deprecated")  # What the client calls plain completions.
@pytest.mark.parametrize("device", ["numpy", pytest.param("cpu", marks=pytest.mark.slow)])
def test_chat(folder, device):
    write_language_model("llama", generation=GENERATION)
    expected = json.loads(FIXTURE.read_text("utf-8"))["llama"]
    with serving("llama", "--device", device, "--stop", "never said") as server:
        client, compiled = server.openai(), server.metric("tfl_compilations_total")

        def chat(messages=CHATS[0], **options):
            return client.chat.completions.create(model="llama", messages=messages, **options)

        replies = together(chat, CHATS * 5)
        assert [reply.choices[0].message.content for reply in replies] == expected[len(TEXTS) :] * 5
        *chunks, last = chat(stream=True, stream_options={"include_usage": True}, frequency_penalty=0, user="me")
        assert "".join(chunk.choices[0].delta.content for chunk in chunks) == expected[len(TEXTS)]
        assert (last.usage, chunks[-1].choices[0].finish_reason) == (
            replies[0].usage,
            replies[0].choices[0].finish_reason,
        )
        continued = client.completions.create(model="llama", prompt=TEXTS)
        assert [choice.text for choice in continued.choices] == expected[: len(TEXTS)]
        assert server.predict([{"messages": CHATS[0]}, CHATS[1]]) == [
            {"answer": text} for text in expected[len(TEXTS) :]
        ]

        assert "max_tokens is a setting" in server.predict([{"prompt": "Why?", "max_tokens": 2}])

        short = chat(max_completion_tokens=2)
        assert (short.usage.completion_tokens, short.choices[0].finish_reason) == (2, "length")
        assert chat(stop=expected[len(TEXTS)][0]).choices[0].message.content == ""
        drawn = [[one.message.content for one in chat(temperature=2, seed=7, n=2).choices] for _ in range(2)]
        assert drawn[0] == drawn[1] and drawn[0][0] != drawn[0][1]
        form = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"enum": [[1], [2]]}}}
        assert chat(response_format=form).choices[0].message.content in ("[1]", "[2]")
        assert server.metric("tfl_compilations_total") == compiled

        picture = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "file:///a.png"}}]}]
        for wrong, param in [
            ({"logit_bias": {"5": 9}}, "logit_bias"),
            ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools"),
            ({"temperature": -1}, "temperature"),
            ({"messages": picture}, None),
            ({"messages": [{"role": "user", "content": "x" * 300}]}, None),
        ]:
            with pytest.raises(openai.BadRequestError) as raised:
                chat(**wrong)
            assert raised.value.param == param
        assert raised.value.code == "context_length_exceeded"


def test_a_client_that_leaves_frees_its_place_and_sigterm_waits_for_the_others(folder):
    write_language_model("llama", generation=ENDLESS, max_position_embeddings=10**6)
    with serving("llama", *NUMPY, "--batch-size", 1, "--max-queue", 2) as server:
        endless = server.send("/v1/completions", {"prompt": "a", "stream": True})
        stream = endless.getresponse()
        assert stream.readline().startswith(b"data: ")
        waiting = server.send("/v1/completions", {"prompt": "b", "max_tokens": 3})
        wait_until(lambda: server.metric("tfl_requests_in_hand") == 2)
        assert server.ask("/v1/completions", {"prompt": "c"}).status == 429
        server.process.send_signal(signal.SIGTERM)
        assert stream.readline() and server.process.poll() is None
        stream.close(), endless.close()
        assert json.load(waiting.getresponse())["usage"]["completion_tokens"] == 3
        assert server.process.wait(60) == 0


def test_tensors_of_any_length_need_no_compiler(folder):
    Path("g.yaml").write_text("nodes:\n  x: placeholder(float32, [batch, length])\n  y: reduce_sum(x[:, :50] * 2, 1)\n")
    with serving("g.yaml") as server:
        compiled = server.metric("tfl_compilations_total")
        for count, length in [(1, 1), (1, 70), (5, 49), (2, 51), (300, 3)]:
            x = np.random.default_rng(0).integers(0, 9, (count, length))
            assert server.ask("/v1/models/g:predict", {"inputs": x.tolist()}).body == {
                "outputs": (2 * x[:, :50]).sum(1).tolist()
            }
        assert server.metric("tfl_compilations_total") == compiled
        assert "not equally long" in server.predict([[1], [1, 2]])
