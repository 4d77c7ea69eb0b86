"""The ONNX file that a path, a folder or an `hf://` address stands for."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from trtq.errors import InputError
from trtq.graph.export_commands import how_to_export
from trtq.system.hub import HubAddress, is_hub_address, processor_files_in

_NAMES_SHOWN = 8


@dataclass(frozen=True)
class ModelFile:
    path: Path
    address: HubAddress | None = None  # if `path` is a copy of a file on the hub
    holder: str = ""  # the name of the folder or the repository that the user gave

    @property
    def stem(self) -> str:
        """Exporters call every file model.onnx, so then its holder names the outputs."""
        return self.holder if self.holder and self.path.stem == "model" else self.path.stem

    @property
    def name(self) -> str:
        return str(self.address or self.path)

    def fetch_beside(self, locations: Collection[str]) -> None:
        """Bring the external data of a model from the hub."""
        if self.address and locations:
            folder = posixpath.dirname(self.address.path)
            self.address.fetch(posixpath.normpath(posixpath.join(folder, x)) for x in locations)


def find_model_file(path: Path) -> ModelFile:
    if is_hub_address(str(path)):
        return _from_the_hub(str(path))
    if not os.path.isdir(path):
        return ModelFile(path)
    try:
        names = [str(each.relative_to(path)) for x in ("*", "onnx/*") for each in path.glob(x)]
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from None
    if not (models := _models_among(names)):
        advice = how_to_export(str(path), names, path / "config.json")
        raise InputError(f"the folder {path} has no ONNX model. {advice}")
    return ModelFile(path / _the_only(models, str(path)), holder=Path(os.path.abspath(path)).name)


def _from_the_hub(text: str) -> ModelFile:
    address = HubAddress.parse(text)
    if address is None:
        raise InputError(f"{text!r} is not understood. Write hf://ORG/NAME/FILE.onnx.")
    if not address.path.lower().endswith(".onnx"):
        inside = f"{address.path}/" if address.path else ""
        models = [name for name in _hub_models(address) if name.startswith(inside)]
        if not models:
            raise _not_on_the_hub(address)
        address = replace(address, path=_the_only(models, str(replace(address, path=""))))
    root = address.fetch([address.path, *processor_files_in(PurePosixPath(address.path).parent)])
    if not os.path.isfile(root / address.path):
        raise _not_on_the_hub(address)
    return ModelFile(root / address.path, address, address.repository.partition("/")[2])


def _hub_models(address: HubAddress) -> list[str]:
    """Refuses a repository that has none."""
    names = address.list_files()
    if models := _models_among(names):
        return models
    config = address.fetch(["config.json"]) / "config.json"
    advice = how_to_export(address.repository, names, config, is_local=False)
    raise InputError(f"{replace(address, path='')} has no ONNX model. {advice}")


def _not_on_the_hub(address: HubAddress) -> InputError:
    return InputError(f"there is no model {address}. Give one of {_listed(_hub_models(address))}.")


def _models_among(names: Sequence[str]) -> list[str]:
    """Without those that are named as trtq's outputs are: model.int8.onnx beside model.onnx."""
    models = {name for name in names if name.lower().endswith(".onnx")}
    models -= {name for name in models if posixpath.basename(name).startswith(".")}
    stems = tuple(name[: -len("onnx")] for name in models)
    made = {name for name in models for stem in stems if name[: -len(".onnx")].startswith(stem)}
    return sorted(models - made)


def _the_only(models: Sequence[str], place: str) -> str:
    if len(models) > 1:
        raise InputError(
            f"{place} has {len(models)} ONNX models: {_listed(models)}. Name one, as in "
            f"{place}/{min(models, key=len)}."
        )
    return models[0]


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:_NAMES_SHOWN]) + (", ..." if len(names) > _NAMES_SHOWN else "")
