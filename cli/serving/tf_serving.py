"""TensorFlow Serving's REST interface: a model's status, its metadata, and `:predict`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from aiohttp import web

from tfl.cli.serving.deployment import DEPLOYMENT
from tfl.cli.serving.guards import Refusal, json_body, require_few
from tfl.cli.serving.metrics import METRICS
from tfl.cli.serving.openai_api import model_entry
from tfl.cli.serving.openai_parameters import GENERATING
from tfl.cli.serving.rounds import Answer, Served
from tfl.cli.serving.served_generator import ServedGenerator, Writing
from tfl.cli.serving.served_predictions import ServedPredictions
from tfl.engine.graph.nodes import Ref
from tfl.engine.inference.decoding.completion import Completion
from tfl.engine.inference.predictions import ALL_COLUMNS
from tfl.engine.inference.serving.instances import is_binary, request_source, require_short_texts, with_texts
from tfl.engine.program.dims import is_symbolic
from tfl.engine.program.dtypes import dtype_name
from tfl.engine.runtime.feeds import declared_dtype, declared_shape
from tfl.graphio.data.outputs.rows import Rows
from tfl.graphio.data.uploads import UploadReader
from tfl.graphio.diagnostics import listed

_SIGNATURE = "serving_default"
_KEYS = ("instances", "inputs", "signature_name")
_DTYPES = {"float32": "FLOAT", "float64": "DOUBLE", "float16": "HALF"}  # The others have their own names.


def _served(request: web.Request) -> Served:
    served = request.app[DEPLOYMENT].model(request.match_info["name"])
    if request.match_info.get("version", str(served.version)) != str(served.version):
        raise Refusal(404, f"this server has only version {served.version}")
    return served


async def status(request: web.Request) -> web.Response:
    """OpenAI's interface has this route too, so the answer has the keys of both."""
    deployment = request.app[DEPLOYMENT]
    deployment.require_name(request.match_info["name"])
    version, state = (_served(request).version, "AVAILABLE") if deployment.served else (1, "LOADING")
    entry = {"version": str(version), "state": state, "status": {"error_code": "OK", "error_message": ""}}
    return web.json_response({"model_version_status": [entry]} | model_entry(deployment))


async def metadata(request: web.Request) -> web.Response:
    served = _served(request)
    prediction = served.prediction
    inputs = served.reader.inputs.values() if isinstance(served, ServedPredictions) else prediction.inputs
    signature = {
        "inputs": {ref.name: _tensor_info(ref) for ref in inputs},
        "outputs": {}
        if prediction.generates or prediction.needs
        else {r.name: _tensor_info(r) for r in prediction.refs},
        "method_name": "tensorflow/serving/predict",
    }
    spec = {"name": request.app[DEPLOYMENT].name, "signature_name": "", "version": str(served.version)}
    columns = served.reader.columns if isinstance(served, ServedPredictions) else ["messages", "prompt"]
    about = {"signature_def": {"signature_def": {_SIGNATURE: signature}}, "columns": columns}
    return web.json_response({"model_spec": spec, "metadata": about})


def _tensor_info(ref: Ref) -> dict[str, Any]:
    shape, dtype = declared_shape(ref), declared_dtype(ref)
    name = "INVALID" if dtype is None else _DTYPES.get(dtype_name(dtype), dtype_name(dtype).upper())
    sizes = [{"size": str(-1 if is_symbolic(size) else size), "name": ""} for size in shape or ()]
    return {
        "dtype": f"DT_{name}",
        "tensor_shape": {"dim": sizes, "unknown_rank": shape is None},
        "name": f"{ref.name}:0",
    }


async def predict(request: web.Request) -> web.Response:
    _served(request)
    body = await json_body(request)
    instances, served = _instances(body), _served(request)
    _refuse_settings(served, instances)
    if isinstance(served, ServedGenerator):
        answer = await _generated(request, served, instances)
    else:
        assert isinstance(served, ServedPredictions)
        answer = await served.predict(instances)
    rows = [record for part in answer.rows for record in part.records()]
    result: dict[str, Any] = {"predictions": rows}
    if "inputs" in body:
        columns = {name: [row[name] for row in rows] for name in rows[0]}
        result = {"outputs": next(iter(columns.values())) if len(columns) == 1 else columns}
    return web.json_response(result | ({"warnings": answer.warnings} if answer.warnings else {}))


def _instances(body: dict[str, Any]) -> list[Any]:
    """`inputs` has a list for each name, where `instances` has a mapping for each example."""
    if unknown := [key for key in body if key not in _KEYS]:
        raise Refusal(400, f"the body has the key {unknown[0][:60]}, and may have {listed(_KEYS)}")
    if body.get("signature_name") not in (None, "", _SIGNATURE):
        raise Refusal(400, f"the model has only the signature {_SIGNATURE}")
    if ("instances" in body) == ("inputs" in body):
        raise Refusal(400, "the body must have either instances or inputs")
    given = body.get("instances", body.get("inputs"))
    if "inputs" in body and isinstance(given, dict) and not is_binary(given):
        if not all(isinstance(column, list) for column in given.values()) or len({*map(len, given.values())}) > 1:
            raise Refusal(400, "each of the inputs must be a list, with one value for each example")
        require_few(len(next(iter(given.values()), [])), "examples")
        return [dict(zip(given, row, strict=True)) for row in zip(*given.values(), strict=True)]
    if not isinstance(given, list):
        raise Refusal(
            400, f"{'instances' if 'instances' in body else 'inputs'} must be a list, with one value for each example"
        )
    require_few(len(given), "examples")
    return given


def _refuse_settings(served: Served, instances: Sequence[Any]) -> None:
    """An instance's other keys are columns that the model does not read, so a setting there would do nothing."""
    prediction, is_language_model = served.prediction, isinstance(served, ServedGenerator)
    settings = {*prediction.OPTIONS, *(GENERATING if is_language_model else ())} - {"system", *prediction.keep}
    given = (key for one in instances if isinstance(one, dict) for key, value in one.items() if value is not None)
    if ALL_COLUMNS not in prediction.keep and (name := next((key for key in given if key in settings), None)):
        other = ", or ask /v1/chat/completions or /v1/completions" * is_language_model
        raise Refusal(400, f"{name} is a setting, and an instance cannot hold one; start the server with it{other}")


async def _generated(request: web.Request, served: ServedGenerator, instances: Sequence[Any]) -> Answer:
    prediction, beside = served.prediction, list[Rows]()
    require_short_texts(instances := with_texts(instances))

    def begin(add: Callable[[Completion], None]) -> None:
        (part,) = prediction.prompts(place := request_source(instances), UploadReader())
        for prompt, cells in part:
            add(prediction.begin(prompt, place, len(beside)))
            beside.append(cells)

    async with served.writing(Writing(begin, streams=False)) as writing:
        texts = await writing.texts()
    request.app[METRICS].tokens.inc(sum(one.answer_length for one in writing.completions))
    cut = [number for number, one in enumerate(writing.completions, 1) if one.ending == "length"]
    warnings = [*writing.warnings, *[f"the limit on tokens cut off the answer of instance {listed(cut)}"] * bool(cut)]
    return Answer(list(map(prediction.row, beside, texts)), warnings, 0)


_MODELS = ("/v1/models/{name:[^/:]+}", r"/v1/models/{name:[^/:]+}/versions/{version:\d+}")
routes = [
    route
    for model in _MODELS
    for route in (web.get(model, status), web.get(f"{model}/metadata", metadata), web.post(f"{model}:predict", predict))
]
