"""A published model's folder as a model: its files, its inputs and outputs, and what is refused."""

import sys
from pathlib import Path

import duckdb
import huggingface_hub
import numpy as np
import pytest
from safetensors.numpy import save

from support.tiny_encoders import assert_alike, write_case
from support.tiny_models import write_files
from tfl import api

TEXTS = ["the cat, in town", "Zoë is the dog"]


@pytest.fixture(autouse=True)
def texts(folder, monkeypatch):
    monkeypatch.setenv("TFL_DEVICE", "numpy")
    Path("texts.txt").write_text("\n".join(TEXTS), "utf-8")


def scores(tfl, model="model", source="texts.txt", **options):
    return [row["score"] for row in tfl("predict", model, source, "--json", **options).lines]


def test_shards_with_old_names_and_no_prefix(tfl):
    weights = write_case("model", "bert pairs")
    expected = scores(tfl)
    stored = {"embeddings.position_ids": np.arange(50)[None], "cls.predictions.bias": np.zeros(280, np.float32)}
    for name, value in weights.items():
        stored[name.removeprefix("bert.").replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")] = (
            value
        )
    shards = {name: f"model-{i % 2}.safetensors" for i, name in enumerate(stored)}
    Path("model/model.safetensors").unlink()
    write_files("model", {file: {k: v for k, v in stored.items() if shards[k] == file} for file in shards.values()})
    write_files("model", {"model.safetensors.index.json": {"weight_map": shards}})
    assert scores(tfl) == expected
    assert tfl("convert", "model", "-o", "g.yaml").code == 0
    assert scores(tfl, "g.yaml") == expected
    write_files("model", {"model.safetensors.index.json": {"weight_map": dict.fromkeys(stored, "../x.safetensors")}})
    assert "no .safetensors file beside it" in tfl("predict", "model", "texts.txt").err


def test_weights_at_odd_places_in_their_file(tfl):
    graph = """
    weights: {file: w.safetensors}
    nodes:
      table: variable(zeros([600, 256]))
      w: variable(zeros([512, 256]))
      y: matmul(gather(table, range(0, 600, 3)), w, transpose_b=true)
    """
    random = np.random.default_rng(0)
    table, w = (random.normal(size=(rows, 256)).astype(np.float32) for rows in (600, 512))
    data = save({"table": table, "w": w})
    size = int.from_bytes(data[:8], "little")
    Path("w.safetensors").write_bytes((size + 1).to_bytes(8, "little") + data[8 : 8 + size] + b" " + data[8 + size :])
    Path("g.yaml").write_text(graph)
    for device in ("numpy", "cpu"):
        session = api.load("g.yaml", device=device)
        for _ in range(2):
            np.testing.assert_allclose(session.run()["y"], table[::3] @ w.T, atol=1e-3)
        np.testing.assert_allclose(session.run(fetch="w")["w"], w)


@pytest.mark.parametrize(
    ("config", "files", "message"),
    [
        ({"position_embedding_type": "relative_key"}, {}, 'position_embedding_type: "relative_key"'),
        ({"hidden_act": "mish')"}, {}, 'hidden_act: "mish\')"'),
        ({"is_decoder": True}, {}, "is_decoder: true"),
        ({"quantization_config": {"quant_method": "gptq"}}, {}, "quant_method"),
        ({"num_hidden_layers": 1}, {}, "that the graph would ignore"),
        ({"auto_map": {"AutoModel": "mine.Model"}}, {}, "code of its own"),
        ({"model_type": "../bert"}, {}, "tfl knows bart, bert, distilbert"),
        ({"model_type": "albert"}, {"onnx/model.onnx": ""}, "its ONNX file instead: model/onnx/model.onnx"),
        ({"architectures": ["BertForMultipleChoice"]}, {"modules.json": []}, "is a BertForMultipleChoice"),
        ({}, {"config.json": "[]"}, "holds no mapping"),
        ({}, {"tokenizer_config.json": {"tokenizer_class": "BertJapaneseTokenizer"}}, "BertJapaneseTokenizer"),
        ({}, {"tokenizer_config.json": {"added_tokens_decoder": 3}}, "tokenizer"),
        ({}, {"1_Pooling/config.json": {"pooling_mode": "median"}}, 'pooling_mode: "median"'),
        ({}, {"2_Dense/config.json": {"activation_function": "os.system"}}, "activation_function"),
    ],
)
def test_what_tfl_does_not_compute_is_refused_by_name(tfl, config, files, message):
    write_case("model", "bert dense", config, files)
    outcome = tfl("predict", "model", "texts.txt")
    assert (outcome.code, outcome.out) == (1, "")
    assert message in outcome.err


def test_a_pickle_is_refused_with_the_way_forward(tfl):
    write_case("model", "bert pairs")
    Path("model/model.safetensors").rename("model/pytorch_model.bin")
    error = tfl("predict", "model", "texts.txt").err
    assert "a Python pickle" in error and "model/pytorch_model.bin model/model.safetensors" in error


def test_a_user_adds_an_architecture(tfl, monkeypatch):
    write_case("model", "roberta regression")
    expected = scores(tfl)
    write_case(
        "model",
        "roberta regression",
        {"model_type": "camembert"},
        {"tokenizer_config.json": {"tokenizer_class": "RobertaTokenizer"}},
    )
    monkeypatch.setenv("TFL_ARCHITECTURES", "mine")
    write_files("mine", {"camembert.yaml": "extends: roberta.yaml"})
    assert scores(tfl) == expected
    write_files("mine", {"camembert.yaml": "extends: roberta.yaml\nnodes: {hidden: -roberta}"})
    assert scores(tfl) != expected


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        ("a.csv", 'id,Text,note\n1,"{}",a b\n2,{},c d\n'),
        ("b.csv", 'opinion\n"{}"\n{}\n'),
        ("c.csv", 'key,stars,opinion\nk1,5,"{}"\nk2,1,{}\n'),
        ("d.tsv", "1\t{}\n2\t{}\n"),
        ("e.jsonl", '{{"body": "{}", "n": 1}}\n{{"body": "{}", "n": 2}}\n'),
        ("-", "{}\r\n{}\r\n"),
        ("-", '{{"text": "{}"}}\n{{"text": "{}"}}\n'),
        ("-", 'id,text\n1,"{}"\n2,{}\n'),
    ],
)
def test_the_texts_are_found(tfl, name, contents):
    write_case("model", "roberta regression")
    if name != "-":
        Path(name).write_text(contents.format(*TEXTS), "utf-8")
    assert scores(tfl, source=name, stdin=contents.format(*TEXTS)) == scores(tfl)


def test_a_table_that_does_not_say_where_its_texts_are(tfl):
    write_case("model", "bert dense")
    Path("t.csv").write_text("title,body\nthe cat,is in town\n")
    assert "which column holds the texts in t.csv, which has title and body" in tfl("predict", "model", "t.csv").err
    assert len(tfl("predict", "model", "{file: t.csv, columns: [body]}", "--json").lines) == 1
    write_case("answers", "distilbert answers")
    assert "takes pairs of texts" in tfl("predict", "answers", "texts.txt").err
    Path("pairs.csv").write_text("text,text_pair\nthe cat,is in town\n")
    assert "takes single texts, and pairs.csv has pairs" in tfl("predict", "model", "pairs.csv").err


def test_npy_and_parquet(tfl):
    write_case("model", "bert dense")
    write_case("tagger", "bert entities")
    vectors = [row["embedding"] for row in tfl("predict", "model", "texts.txt", "--json").lines]
    assert tfl("predict", "model", "texts.txt", "-o", "v.npy").code == 0
    np.testing.assert_array_equal(np.load("v.npy"), np.float32(vectors))
    for model in ("model", "tagger"):
        assert tfl("predict", model, "texts.txt", "-o", "v.parquet").code == 0
        table = duckdb.connect().sql("FROM 'v.parquet'")
        rows = [dict(zip(table.columns, row, strict=True)) for row in table.fetchall()]
        assert_alike(rows, tfl("predict", model, "texts.txt", "--json").lines)
    assert "one array of numbers" in tfl("predict", "tagger", "texts.txt", "-o", "t.npy").err
    assert not Path("t.npy").exists()


@pytest.mark.parametrize("name", ["bert dense", "bert entities"])
def test_what_is_written_of_it_needs_the_folder_no_more(tfl, name):
    write_case("model", name)
    expected = tfl("predict", "model", "texts.txt", "--json").lines
    assert tfl("validate", "model").err == ""
    Path("out").mkdir()
    written = {"out/a.yaml": "convert", "out/b.yaml": "optimize"} | (
        {"out/c.onnx": "convert"} if "dense" in name else {}
    )
    for output, command in written.items():
        assert tfl(command, "model", "-o", output).code == 0
    Path("model").rename("gone")
    for output in written:
        assert_alike(tfl("predict", output, "texts.txt", "--json").lines, expected)


def test_a_name_is_downloaded_once_and_only_in_part(tfl, folder, monkeypatch):
    write_case("hub", "bert pairs", files={"pytorch_model.bin": "", "onnx/model.onnx": "", "modeling.py": ""})
    snapshot, fetched = folder / "cache/models--org--tiny/snapshots/abc", []

    def download(repository, file, revision):
        assert (repository, revision) == ("org/tiny", "v1" if file == "config.json" else "abc")
        write_files(snapshot.parents[1], {"refs/v1": "abc"})
        snapshot.mkdir(parents=True, exist_ok=True)
        fetched.append(file)
        (snapshot / file).write_bytes(Path("hub", file).read_bytes())
        return snapshot / file

    names = [path.relative_to("hub").as_posix() for path in Path("hub").rglob("*.*")]
    monkeypatch.setenv("HF_ASSETS_CACHE", "assets")
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda *_, **__: names)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert scores(tfl, "hf:org/tiny@v1") == scores(tfl, "hub")
    assert set(fetched) == {"config.json", "model.safetensors", "tokenizer_config.json", "vocab.txt"}
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    assert scores(tfl, "hf:org/tiny@v1") == scores(tfl, "hub")
    assert "write hf:ORG/NAME" in tfl("predict", "hf:../tiny", "texts.txt").err
