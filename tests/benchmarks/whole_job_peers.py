"""The guides' models in PyTorch, for whole_jobs.py. Each goes from the same files to answers.csv."""

import copy
import csv
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Subset, TensorDataset

torch.manual_seed(0)


def split(data, shuffled=True, gap=0):
    """The examples that tfl holds out too."""
    held = round(len(data) * 0.2)
    rows = (np.random.default_rng(0).permutation(len(data)) if shuffled else np.arange(len(data))).tolist()
    return Subset(data, rows[: -held - gap]), Subset(data, rows[-held:])


def fit(model, loss_of, parts, rate, epochs, patience, batch_size=32, collate=None):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer, best, kept, waited = torch.optim.Adam(trained, rate, eps=1e-7), np.inf, None, 0
    training, validation = (DataLoader(part, batch_size, part is parts[0], collate_fn=collate) for part in parts)
    for _ in range(epochs):
        model.train()
        for batch in training:
            optimizer.zero_grad()
            loss_of(*batch).backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            loss = sum(loss_of(*batch).item() * len(batch[-1]) for batch in validation)
        best, kept, waited = (loss, copy.deepcopy(model.state_dict()), 0) if loss < best else (best, kept, waited + 1)
        if waited >= patience:
            break
    model.load_state_dict(kept)
    torch.save(kept, "peer.pt")
    torch.set_grad_enabled(False)


def dense(inputs, units):
    layer = nn.Linear(inputs, units)
    nn.init.xavier_uniform_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def write(header, rows):
    with open("answers.csv", "w", newline="") as file:
        csv.writer(file).writerows([header, *rows])


def table():
    import pandas as pd

    train, test = pd.read_csv("train.csv"), pd.read_csv("test.csv")
    taught, numbers = train.iloc[split(train)[0].indices], list("abcd")
    medians = taught[numbers].median()
    filled = taught[numbers].fillna(medians)

    def features(frame):
        scaled = (frame[numbers].fillna(medians) - filled.mean()) / filled.std(ddof=0)
        flags = [np.eye(7)[pd.Categorical(frame[c], sorted(taught[c].dropna().unique())).codes + 1] for c in "ef"]
        return torch.tensor(np.hstack([scaled, *flags]), dtype=torch.float32)

    labels = torch.tensor((train.label == "yes").to_numpy(int))
    weights = torch.tensor(len(taught) / 2 / np.bincount(taught.label == "yes"), dtype=torch.float32)
    model = nn.Sequential(dense(18, 32), nn.ReLU(), dense(32, 2))

    def loss(x, y):
        return (weights[y] * F.cross_entropy(model(x), y, reduction="none")).mean()

    fit(model, loss, split(TensorDataset(features(train), labels)), 3e-3, 100, 10)
    write(["label", "answer"], zip(test.label, np.array(["no", "yes"])[model(features(test)).argmax(1)], strict=True))


def forecast():
    import pandas as pd

    def windows(file):
        frame = pd.read_csv(file, parse_dates=["date"]).ffill()
        values = torch.tensor(frame[["temp_max", "temp_min", "precipitation", "wind"]].to_numpy(np.float32))
        angles = torch.tensor(frame.date.dt.dayofyear.to_numpy(np.float32)[13:, None]) * (2 * np.pi / 365.25)
        return values.unfold(0, 14, 1).mT, torch.cat([angles.sin(), angles.cos()], 1), values[14:, 0].unfold(0, 3, 1)

    past, season, future = windows("train.csv")
    parts = split(TensorDataset(past[:-3], season[:-3], future), shuffled=False, gap=16)
    deviation, mean = torch.std_mean(past[parts[0].indices], (0, 1))
    model = nn.ModuleList([nn.GRU(4, 16, batch_first=True), dense(18, 3)])

    def predicted(past, season):
        state = model[0]((past - mean) / deviation)[1][0]
        return past[:, -1, :1] + model[1](torch.cat([state, season], 1)) * deviation[0]

    fit(model, lambda past, season, future: F.mse_loss(predicted(past, season), future), parts, 3e-3, 60, 8)
    write([f"forecast_{i}" for i in range(3)], predicted(*windows("test.csv")[:2]).tolist())


class Folder:
    def __init__(self, folder, side):
        self.paths, self.side = sorted(map(str, Path(folder).glob("*/*.jpg"))), side

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, i):
        from PIL import Image

        image = Image.open(self.paths[i]).convert("RGB").resize((self.side, self.side), Image.Resampling.BILINEAR)
        return torch.from_numpy(np.array(image)), int(self.paths[i].split("/")[1][1:])


class ResNet(nn.Module):
    def __init__(self):
        from safetensors.torch import load_file

        super().__init__()
        self.w = load_file("resnet18/model.safetensors")
        names = [name for name in self.w if name.startswith("layer4") and name.endswith(("weight", "bias"))]
        self.w |= {name: nn.Parameter(self.w[name]) for name in names}
        self.trained, self.head = nn.ParameterList(self.w[name] for name in names), dense(512, 10)

    def unit(self, x, conv, norm, stride):
        weight = self.w[f"{conv}.weight"]
        x = F.conv2d(x, weight, None, stride, weight.shape[-1] // 2)
        return F.batch_norm(x, *(self.w[f"{norm}.{key}"] for key in ("running_mean", "running_var", "weight", "bias")))

    def forward(self, x):
        x = x.float()
        if self.training:
            x = F.pad(torch.where(torch.rand(len(x), 1, 1, 1) < 0.5, x.flip(2), x), (0, 0, 4, 4, 4, 4))
            corners = torch.randint(9, (len(x), 2)).tolist()
            x = torch.stack([picture[i : i + 64, j : j + 64] for picture, (i, j) in zip(x, corners, strict=True)])
            x = (x + (torch.rand(len(x), 1, 1, 1) * 2 - 1) * 25.5).clamp(0, 255)
        x = ((x / 255 - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])).permute(0, 3, 1, 2)
        x = F.max_pool2d(self.unit(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
        for name in (f"layer{layer}.{block}" for layer in range(1, 5) for block in range(2)):
            stride = 2 if f"{name}.downsample.0.weight" in self.w else 1
            y = self.unit(
                self.unit(x, f"{name}.conv1", f"{name}.bn1", stride).relu(), f"{name}.conv2", f"{name}.bn2", 1
            )
            x = (y + (self.unit(x, f"{name}.downsample.0", f"{name}.downsample.1", 2) if stride > 1 else x)).relu()
        return self.head(x.mean((2, 3)))


def pictures():
    model, test = ResNet(), Folder("test", 64)
    fit(model, lambda x, y: F.cross_entropy(model(x), y), split(Folder("train", 64)), 5e-4, 3, 2)
    answers = [f"c{k}" for x, _ in DataLoader(test, 32) for k in model(x).argmax(1).tolist()]
    write(["path", "answer"], zip(test.paths, answers, strict=True))


def epoch(workers):
    layers = [(nn.Conv2d(a, b, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)) for a, b in ((3, 16), (16, 32))]
    model = nn.Sequential(*layers[0], *layers[1], nn.Flatten(), dense(2048, 10)).to(memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(model.parameters())
    for x, y in DataLoader(Folder("jpeg50000", 32), 64, shuffle=True, num_workers=int(workers)):
        optimizer.zero_grad()
        F.cross_entropy(model(x.permute(0, 3, 1, 2) / 255), y).backward()
        optimizer.step()


if __name__ == "__main__":
    jobs = {"table": table, "forecast": forecast, "pictures": pictures, "epoch": epoch}
    jobs[sys.argv[1]](*sys.argv[2:])
