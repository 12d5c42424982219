"""The benchmark's models for the other frameworks, written once against the few layers in peers.py.

They take their weights by the names that tfl's graphs give them, so each framework's output also checks tfl's.
"""


def mlp(n, x):
    return n.dense(n.relu(n.dense(n.relu(n.dense(x, "first")), "second")), "logits")


def lenet(n, x):
    for name in ("first.edges", "second.edges"):
        x = n.max_pool(n.relu(n.conv(x, name, padding="VALID")), 2, 2)
    return n.dense(n.relu(n.dense(n.flatten(x), "hidden")), "logits")


def resnet(n, x):
    def layer(x, name, stride=1):
        return n.batch_norm(n.conv(x, f"{name}.linear", stride), f"{name}.norm")

    x = n.relu(layer(x, "stem"))
    for filters in (16, 32, 64):
        for name in (f"down{filters}", f"at{filters}.0", f"at{filters}.1"):
            stride = 2 if name in ("down32", "down64") else 1
            second = layer(n.relu(layer(x, f"{name}.first", stride)), f"{name}.second")
            x = n.relu(second + (layer(x, f"{name}.skip", stride) if stride > 1 else x))
    return n.dense(n.image_mean(x), "logits")


def lstm(n, x):
    return n.dense(n.lstm(n.embedding(x, "vectors"), "memory"), "logits")


def gpt(n, x):
    x = n.embedding(x, "what") + n.weights["where.table"]
    for name in (f"layers.{i}" for i in range(4)):
        normed = n.layer_norm(x, f"{name}.before_attention")
        mixed = n.attention(*(n.dense(normed, f"{name}.attended.{part}") for part in ("query", "key", "value")), 4)
        x = x + n.dense(mixed, f"{name}.attended.out")
        x = x + n.dense(n.gelu(n.dense(n.layer_norm(x, f"{name}.before_mlp"), f"{name}.up")), f"{name}.down")
    return n.dense(n.layer_norm(x, "final"), "logits")


def attention(n, x):
    return n.dense(n.attention(*(n.dense(x, f"y.{part}") for part in ("query", "key", "value")), 4), "y.out")


def _last_layers(n, x, window):
    for name in ("c3", "c4", "c5"):
        x = n.relu(n.conv(x, name))
    x = n.flatten(n.max_pool(x, window, 2))
    return n.dense(n.relu(n.dense(n.relu(n.dense(x, "f6")), "f7")), "logits")


def alexnet(n, x):
    x = n.max_pool(n.relu(n.conv(x, "c1", 4, 2)), 3, 2)
    return _last_layers(n, n.max_pool(n.relu(n.conv(x, "c2")), 3, 2), 3)


def overfeat(n, x):
    x = n.max_pool(n.relu(n.conv(x, "c1", 4, "VALID")), 2, 2)
    return _last_layers(n, n.max_pool(n.relu(n.conv(x, "c2", padding="VALID")), 2, 2), 2)


def googlenet(n, x):
    def chain(x, *names):
        for name in names:
            x = n.relu(n.conv(x, name))
        return x

    x = n.max_pool(n.relu(n.conv(x, "c1", 2, 3)), 3, 2, "SAME")
    x = n.max_pool(chain(x, "c2", "c3"), 3, 2, "SAME")
    for name in ("i3a", "i3b", "i4a", "i4b", "i4c", "i4d", "i4e", "i5a", "i5b"):
        branches = [
            chain(x, *(f"{name}.{part}" for part in parts))
            for parts in (["one"], ["narrow3", "three"], ["narrow5", "five"])
        ]
        x = n.join_channels([*branches, chain(n.max_pool(x, 3, 1, "SAME"), f"{name}.pool")])
        x = n.max_pool(x, 3, 2, "SAME") if name in ("i3b", "i4e") else x
    return n.dense(n.image_mean(x), "logits")
