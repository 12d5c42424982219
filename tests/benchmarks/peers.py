"""PyTorch, JAX, TensorFlow, onnxruntime and OpenVINO, each set up for speed on a CPU.

`step(case)` gives a function from host inputs to a host result: the logits, or the loss of one update.
"""

import functools
import io

import numpy as np
import peer_models

UNTRAINED = (".mean", ".variance")


class Torch:
    """Eager, which beats torch.compile here, with channels-last images, fused attention, LSTM and optimizers."""

    def __init__(self, device="cpu"):
        import torch

        self.t, self.f, self.device = torch, torch.nn.functional, device
        self.relu = torch.relu_

    def tensor(self, array):
        tensor = self.t.from_numpy(array).to(self.device)
        return (
            tensor.permute(0, 3, 1, 2) if array.ndim == 4 else tensor if tensor.is_floating_point() else tensor.long()
        )

    def weight(self, name, array):
        tensor = self.t.tensor(array, device=self.device)
        if array.ndim == 4:
            return tensor.permute(3, 2, 0, 1).contiguous(memory_format=self.t.channels_last)
        return tensor.T.contiguous() if name.endswith((".w", ".u")) else tensor

    def dense(self, x, name):
        return self.f.linear(x, self.weights[f"{name}.w"], self.weights[f"{name}.b"])

    def conv(self, x, name, stride=1, padding="SAME"):
        w = self.weights[f"{name}.w"]
        padding = {"SAME": w.shape[-1] // 2, "VALID": 0}.get(padding, padding)
        if (
            self.exact and stride == 2 and w.shape[-1] == 3
        ):  # TensorFlow's lopsided padding, which costs PyTorch a copy.
            x, padding = self.f.pad(x, (0, 1, 0, 1)), 0
        return self.f.conv2d(x, w, self.weights.get(f"{name}.b"), stride, padding)

    def max_pool(self, x, size, stride, padding="VALID"):
        return self.f.max_pool2d(x, size, stride, int(padding == "SAME" and stride == 1), ceil_mode=padding == "SAME")

    def batch_norm(self, x, name):
        return self.f.batch_norm(
            x, *(self.weights[f"{name}.{part}"] for part in ("mean", "variance", "scale", "offset")), self.training
        )

    def layer_norm(self, x, name):
        return self.f.layer_norm(x, x.shape[-1:], self.weights[f"{name}.scale"], self.weights[f"{name}.offset"])

    def embedding(self, ids, name):
        return self.f.embedding(ids, self.weights[f"{name}.table"])

    def lstm(self, x, name):
        w, u, b = (self.weights[f"{name}.{part}"] for part in "wub")
        blank = x.new_zeros(1, x.shape[0], u.shape[1])
        return self.t.lstm(
            x, (blank, blank), [w, u, b, self.t.zeros_like(b)], True, 1, 0.0, self.training, False, True
        )[0]

    def attention(self, q, k, v, heads):
        split = [x.reshape(*x.shape[:2], heads, -1).transpose(1, 2) for x in (q, k, v)]
        return self.f.scaled_dot_product_attention(*split, is_causal=True).transpose(1, 2).flatten(2)

    def gelu(self, x):
        return self.f.gelu(x, approximate="tanh")

    def flatten(self, x):
        return x.permute(0, 2, 3, 1).flatten(1)

    def image_mean(self, x):
        return self.f.adaptive_avg_pool2d(x, 1).flatten(1)

    def join_channels(self, parts):
        return self.t.cat(parts, 1)

    def load(self, case, exact):
        self.weights = {name: self.weight(name, array) for name, array in case.weights.items()}
        self.training, self.exact = case.training, exact
        return getattr(peer_models, case.model)

    def step(self, case, exact=False):
        if case.model is None:
            return self._single_op(case)
        if case.model == "recommender":
            return self._sparse_update(case)
        model, (x, *label) = self.load(case, exact), case.inputs.values()
        if not case.training:
            return self.t.inference_mode()(lambda: model(self, self.tensor(x)).cpu().numpy())
        trained = [w.requires_grad_() for name, w in self.weights.items() if not name.endswith(UNTRAINED)]
        optimizer = (
            self.t.optim.Adam(trained, eps=1e-7, fused=True)
            if case.adam
            else self.t.optim.SGD(trained, 0.01, fused=True)
        )

        def update():
            optimizer.zero_grad()
            y = model(self, self.tensor(x))
            loss = (
                self.f.cross_entropy(y.flatten(0, -2), self.tensor(label[0]).flatten()) if label else y.square().mean()
            )
            loss.backward()
            optimizer.step()
            return loss.item()

        return update

    def _sparse_update(self, case):
        tables = {name: self.t.tensor(case.weights[f"{name}.table"]) for name in ("u", "v")}
        optimizer = self.t.optim.Adagrad(
            [table.requires_grad_() for table in tables.values()], 1e-3, initial_accumulator_value=0.1, eps=1e-7
        )

        def update():
            optimizer.zero_grad()
            user, item, rating = (self.tensor(case.inputs[name]) for name in ("user", "item", "rating"))
            u, v = self.f.embedding(user, tables["u"], sparse=True), self.f.embedding(item, tables["v"], sparse=True)
            loss = self.f.mse_loss((u * v).sum(-1), rating)
            loss.backward()
            optimizer.step()
            return loss.item()

        return update

    def _single_op(self, case):
        t, f, values = self.t, self.f, list(case.inputs.values())
        w = (
            self.weight("", case.weights["w"].swapaxes(2, 3).copy() if case.op == "depthwise" else case.weights["w"])
            if "w" in case.weights
            else None
        )
        function = {
            "softmax": lambda x: t.softmax(x, -1),
            "matmul": t.matmul,
            "sum": t.sum,
            "row sums": lambda x: x.sum(1),
            "column sums": lambda x: x.sum(0),
            "conv": lambda x: f.conv2d(x, w, padding=1).permute(0, 2, 3, 1),
            "depthwise": lambda x: f.conv2d(x, w, padding=1, groups=x.shape[1]).permute(0, 2, 3, 1),
            "conv input gradient": lambda g: f.conv_transpose2d(g, w, padding=1).permute(0, 2, 3, 1),
            "conv filter gradient": lambda x, g: t.ops.aten.convolution_backward(
                g, x, w, None, [1, 1], [1, 1], [1, 1], False, [0, 0], 1, [False, True, False]
            )[1].permute(2, 3, 1, 0),
        }[case.op]
        return t.inference_mode()(lambda: function(*map(self.tensor, values)).numpy())


class OnnxRuntime(Torch):
    """Imported models, and forward passes exported from the PyTorch ones, with all of its graph optimizations."""

    def step(self, case, exact=False):
        if case.onnx:
            return self.running(case.onnx, case.inputs)
        model, x, layers = self.load(case, exact), next(iter(case.inputs.values())), self
        x = x if x.dtype.kind == "f" else x.astype(np.int64)

        class Exported(self.t.nn.Module):
            def forward(self, x):
                return model(layers, x.permute(0, 3, 1, 2) if x.ndim == 4 else x)

        file = io.BytesIO()
        self.t.onnx.export(Exported(), (self.t.from_numpy(x),), file, input_names=["x"], dynamo=False)
        return self.running(file.getvalue(), {"x": x})

    def running(self, model, feeds):
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = self.t.get_num_threads(), 3
        session = onnxruntime.InferenceSession(model, options)
        return lambda: session.run(None, feeds)[0]


class OpenVino:
    """Imported models, tuned for latency. Left to itself it would compute in bfloat16 where the processor has that."""

    def step(self, case, exact=False):
        import openvino

        core = openvino.Core()
        model = core.read_model(case.onnx, b"")
        model.reshape({name: value.shape for name, value in case.inputs.items()})
        settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32"}
        request = core.compile_model(model, "CPU", settings).create_infer_request()
        return lambda: request.infer(case.inputs, share_inputs=True, share_outputs=True)[0]


class Functional:
    """What JAX and TensorFlow write alike. `self.np` is their numpy and `self.nn` their activations."""

    def relu(self, x):
        return self.nn.relu(x)

    def gelu(self, x):
        return self.nn.gelu(x, approximate=True)

    def dense(self, x, name):
        w = self.weights[f"{name}.w"]
        return self.reshape(self.reshape(x, (-1, w.shape[0])) @ w + self.weights[f"{name}.b"], (*x.shape[:-1], -1))

    def conv(self, x, name, stride=1, padding="SAME"):
        x = self.convolve(x, self.weights[f"{name}.w"], stride, padding)
        return x + self.weights[f"{name}.b"] if f"{name}.b" in self.weights else x

    def flatten(self, x):
        return self.reshape(x, (x.shape[0], -1))

    def image_mean(self, x):
        return self.mean(x, (1, 2))

    def normalized(self, x, name, mean, variance):
        return (x - mean) * ((variance + 1e-5) ** -0.5 * self.weights[f"{name}.scale"]) + self.weights[f"{name}.offset"]

    def layer_norm(self, x, name):
        mean = self.mean(x, -1)[..., None]
        return self.normalized(x, name, mean, self.mean((x - mean) ** 2, -1)[..., None])

    def batch_norm(self, x, name):
        if not self.training:
            return self.normalized(x, name, self.weights[f"{name}.mean"], self.weights[f"{name}.variance"])
        mean = self.mean(x, (0, 1, 2))
        return self.normalized(x, name, mean, self.mean((x - mean) ** 2, (0, 1, 2)))

    def attention(self, q, k, v, heads):
        shape = q.shape
        q, k, v = (self.reshape(x, (*shape[:2], heads, -1)) for x in (q, k, v))
        mask = np.triu(np.full((shape[1], shape[1]), -1e30, np.float32), 1)
        weights = self.nn.softmax(self.einsum("bqhd,bkhd->bhqk", q, k) * q.shape[-1] ** -0.5 + mask)
        return self.reshape(self.einsum("bhqk,bkhd->bqhd", weights, v), shape)

    def lstm(self, x, name):
        w, u, b = (self.weights[f"{name}.{part}"] for part in "wub")

        def cell(state, projected):
            i, f, g, o = self.split(projected + state[0] @ u, 4, -1)
            c = self.nn.sigmoid(f) * state[1] + self.nn.sigmoid(i) * self.nn.tanh(g)
            return self.nn.sigmoid(o) * self.nn.tanh(c), c

        blank = np.zeros((x.shape[0], u.shape[0]), np.float32)
        return self.einsum("tbu->btu", self.scan_first(cell, self.einsum("btf,fu->tbu", x, w) + b, (blank, blank)))


class TorchAutocast(Torch):
    def load(self, case, exact):
        model = self.t.autocast(self.device, self.t.bfloat16)(super().load(case, exact))
        return lambda *arguments: model(*arguments).float()


class Jax(Functional):
    """One jitted function a step, with its buffers donated."""

    def __init__(self):
        import jax

        self.jax, self.nn, jnp = jax, jax.nn, jax.numpy
        self.reshape, self.mean, self.einsum, self.split = jnp.reshape, jnp.mean, jnp.einsum, jnp.split

    def convolve(self, x, w, stride, padding):
        return self.jax.lax.conv_general_dilated(
            x, w, (stride, stride), padding, dimension_numbers=("NHWC", "HWIO", "NHWC")
        )

    def max_pool(self, x, size, stride, padding="VALID"):
        return self.jax.lax.reduce_window(
            x, -np.inf, self.jax.lax.max, (1, size, size, 1), (1, stride, stride, 1), padding
        )

    def embedding(self, ids, name):
        return self.weights[f"{name}.table"][ids]

    def scan_first(self, cell, xs, initial):
        return self.jax.lax.scan(lambda state, x: ((after := cell(state, x)), after[0]), initial, xs)[1]

    def step(self, case, exact=False):
        jax, self.training, inputs = self.jax, case.training, list(case.inputs.values())
        weights = {name: jax.numpy.array(array) for name, array in case.weights.items()}

        def forward(weights, x):
            self.weights = weights
            return getattr(peer_models, case.model)(self, x)

        def loss_of(weights, x, label):
            return -jax.numpy.take_along_axis(jax.nn.log_softmax(forward(weights, x)), label[..., None], -1).mean()

        @functools.partial(jax.jit, donate_argnums=0)
        def adam(state, x, label):
            weights, m, v, t = state
            loss, gradients = jax.value_and_grad(loss_of)(weights, x, label)
            m = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, m, gradients)
            v = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, v, gradients)
            rate = 1e-3 * (1 - 0.999**t) ** 0.5 / (1 - 0.9**t)
            return loss, (
                jax.tree.map(lambda w, m, v: w - rate * m / (jax.numpy.sqrt(v) + 1e-7), weights, m, v),
                m,
                v,
                t + 1,
            )

        if not case.training:
            compiled = jax.jit(forward)
            return lambda: np.asarray(compiled(weights, inputs[0]))
        state = [(weights, *(jax.tree.map(jax.numpy.zeros_like, weights) for _ in "mv"), jax.numpy.float32(1))]

        def update():
            loss, state[0] = jax.block_until_ready(adam(state[0], *inputs))
            return float(loss)

        return update


class TensorFlow(Functional):
    """One tf.function a step, with fused batch norm and the fused Adam kernel."""

    xla = False

    def __init__(self):
        import tensorflow as tf

        self.tf, self.nn = tf, tf.nn
        self.reshape, self.mean, self.einsum, self.split = tf.reshape, tf.reduce_mean, tf.einsum, tf.split

    def conv(self, x, name, stride=1, padding="SAME"):
        x = self.nn.conv2d(x, self.weights[f"{name}.w"], stride, padding)
        return self.nn.bias_add(x, self.weights[f"{name}.b"]) if f"{name}.b" in self.weights else x

    def max_pool(self, x, size, stride, padding="VALID"):
        return self.nn.max_pool2d(x, size, stride, padding)

    def batch_norm(self, x, name):
        parts = [self.weights[f"{name}.{part}"] for part in ("scale", "offset", "mean", "variance")]
        return self.tf.compat.v1.nn.fused_batch_norm(x, *parts, epsilon=1e-5, is_training=self.training)[0]

    def embedding(self, ids, name):
        return self.tf.gather(self.weights[f"{name}.table"], ids)

    def scan_first(self, cell, xs, initial):
        return self.tf.scan(cell, xs, tuple(map(self.tf.constant, initial)))[0]

    def step(self, case, exact=False):
        tf, self.training, model = self.tf, case.training, getattr(peer_models, case.model)
        self.weights = {name: tf.Variable(array) for name, array in case.weights.items()}
        trained = [w for name, w in self.weights.items() if not name.endswith(UNTRAINED)]
        slots, count = [[tf.Variable(tf.zeros_like(w)) for _ in "mv"] for w in trained], tf.Variable(0.0)

        def update(x, label):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(label, model(self, x)))
            t = count.assign_add(1)
            for w, (m, v), g in zip(trained, slots, tape.gradient(loss, trained), strict=True):
                settings = {
                    "lr": 1e-3,
                    "beta1": 0.9,
                    "beta2": 0.999,
                    "epsilon": 1e-7,
                    "beta1_power": 0.9**t,
                    "beta2_power": 0.999**t,
                }
                tf.raw_ops.ResourceApplyAdam(
                    var=w.handle, m=m.handle, v=v.handle, grad=tf.convert_to_tensor(g), **settings
                )
            return loss

        compiled = tf.function(
            update if case.training else lambda x: model(self, x), jit_compile=self.xla, autograph=False
        )
        return lambda: compiled(*case.inputs.values()).numpy()


class TensorFlowWithXla(TensorFlow):
    xla = True


PEERS = {
    "torch": Torch,
    "autocast": TorchAutocast,
    "jax": Jax,
    "tensorflow": TensorFlow,
    "tf-xla": TensorFlowWithXla,
    "onnxruntime": OnnxRuntime,
    "openvino": OpenVino,
}
