"""Turns `hf:ORG/NAME[@REVISION]` into a folder in the Hugging Face cache, and `hf:ORG/NAME/FILE.gguf` into a file."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
import time
from pathlib import Path

from tfl.graphio.data.gguf.header import parts_named_by
from tfl.graphio.diagnostics import TflError
from tfl.graphio.importers.published.folders import (
    ADAPTER_CONFIG,
    CONFIG,
    SETTINGS_FILES,
    SHARD_INDEX,
    family_file,
    needed_files,
    onnx_file,
    require_safetensors,
    shards_of,
)

_NAME = re.compile(r"hf:((?:\w[\w.-]*/)?\w[\w.-]*)(?:/((?:\w[\w.-]*/)*\w[\w.-]*\.gguf))?(?:@(\w[\w./-]*))?")
_TRUSTED_SECONDS = 24 * 3600  # For so long a branch is taken not to have moved.


def hub_folder(name: str) -> Path:
    """A model that was fetched lately needs neither the network nor huggingface_hub, which is slow to import."""
    if not (match := _NAME.fullmatch(name)):
        help = "write hf:ORG/NAME, hf:ORG/NAME/FILE.gguf or hf:ORG/NAME@REVISION"
        raise TflError(f"{name} is no name of a model", help=help, code="file")
    repository, gguf, revision = match[1], match[2] or "", match[3] or "main"
    receipt = _receipt_path(repository, gguf, revision)
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
        noted = json.loads(receipt.read_bytes())
        folder = Path(noted["folder"])
        is_fresh = 0 <= time.time() - receipt.stat().st_mtime < _TRUSTED_SECONDS
        ref = folder.parents[1] / "refs" / revision
        is_current = folder.name == revision or (is_fresh and ref.read_text() == folder.name)
        if is_current and all((folder / file).exists() for file in noted["files"]):
            return folder / gguf
    folder, files = _download(name, repository, gguf, revision)
    with contextlib.suppress(OSError):
        if files:
            receipt.parent.mkdir(parents=True, exist_ok=True)
            receipt.write_text(json.dumps({"folder": str(folder), "files": files}))
    return folder / gguf


def _receipt_path(repository: str, gguf: str, revision: str) -> Path:
    """It lies in the folder that huggingface_hub sets aside for other libraries."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    assets = Path(os.environ.get("HF_ASSETS_CACHE") or Path(os.environ.get("HF_HOME") or cache, "assets"))
    places = [os.environ.get(key) for key in ("HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_ENDPOINT")]
    key = hashlib.sha256(repr((repository, gguf, revision, places, SETTINGS_FILES)).encode()).hexdigest()[:32]
    return Path(os.path.expanduser(assets), "tfl", "downloads", "receipts", f"{key}.json")


def _gguf_files(repository: str, wanted: str, names: list[str]) -> list[str]:
    if wanted in names:
        return parts_named_by(wanted)
    offered = sorted((name for name in names if name.endswith(".gguf")), key=lambda name: "q4_k_m" not in name.lower())
    help = f"name one of its GGUF files, as in hf:{repository}/{offered[0]}" if offered else "it has no GGUF file"
    raise TflError(f"hf:{repository} has no {wanted or CONFIG}", help=help, code="file")


def _download(name: str, repository: str, gguf: str, revision: str) -> tuple[Path, list[str]]:
    """The folder and its files. If the hub cannot be asked, the folder is what the cache has, and no file is listed."""
    import huggingface_hub as hub
    from huggingface_hub import errors

    def fetch(file: str) -> Path:
        return Path(hub.hf_hub_download(repository, file, revision=revision))

    try:
        try:
            names = hub.list_repo_files(repository, revision=revision)
        except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
            raise
        except Exception:  # Offline, or any of the ways in which a connection fails.
            for file in [gguf] if gguf else [CONFIG, ADAPTER_CONFIG]:
                if isinstance(cached := hub.try_to_load_from_cache(repository, file, revision=revision), str):
                    return Path(cached).parents[file.count("/")], []
            raise
        if gguf or ({CONFIG, ADAPTER_CONFIG}.isdisjoint(names) and any(file.endswith(".gguf") for file in names)):
            files = _gguf_files(repository, gguf, names)
            first, *_ = map(fetch, files)
            return first.parents[gguf.count("/")], files
        onnx = onnx_file(names)
        advice = onnx and f"name its ONNX file instead, which this fetches: hf download {repository} {onnx}"
        if CONFIG in names:
            family_file(config := fetch(CONFIG), name, lambda: advice)
            require_safetensors(name, names, is_local=False)
        elif ADAPTER_CONFIG in names:
            config = fetch(ADAPTER_CONFIG)
        else:
            raise TflError(f"{name} has no {CONFIG}, so it is no transformers model", help=advice, code="format")
        files = needed_files(names)
        files += shards_of(fetch(SHARD_INDEX)) if SHARD_INDEX in files else []
        folder = config.parent
        for file in files:
            if not (folder / file).exists():  # The folder's name is its commit, in case the branch moves meanwhile.
                hub.hf_hub_download(repository, file, revision=folder.name)
        return folder, files
    except TflError:
        raise
    except errors.GatedRepoError:
        problem, help = "it is gated", "accept its terms on its page, and log in with `hf auth login` or set HF_TOKEN"
    except errors.RepositoryNotFoundError:
        problem, help = "the hub has no such model", "check the name; for a private one, set HF_TOKEN"
    except errors.RevisionNotFoundError:
        problem, help = f"it has no revision {revision}", "name a branch, a tag or a commit"
    except errors.OfflineModeIsEnabled:
        problem, help = "it is not in the cache, and HF_HUB_OFFLINE is set", "unset that, or name a folder"
    except Exception as error:  # The library passes on the errors of whichever HTTP client it uses.
        problem = str(error).strip().partition("\n")[0] or type(error).__name__
        help = "check the name and the connection, or name a folder"
    raise TflError(f"cannot download {name}: {problem}", help=help, code="file")
