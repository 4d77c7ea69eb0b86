"""The `hub` extra: importing its libraries, and fetching files from the Hugging Face Hub."""

from __future__ import annotations

import contextlib
import glob
import importlib
import logging
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from trtq.errors import InputError, MachineError
from trtq.system.progress import log

VOCABULARY_FILES = (
    *("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt"),
    *("spiece.model", "spm.model", "sentencepiece.bpe.model"),
)
# Data only. A repository's Python files are never fetched.
PROCESSOR_FILES = (
    *("config.json", "preprocessor_config.json", "processor_config.json"),
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt"),
    *VOCABULARY_FILES,
)
_ADDRESS = re.compile(r"(?:hf://?)?(\w[\w.-]*/\w[\w.-]*)(?:@([^/]+))?(?:/(.*))?")


def import_extra(module: str, purpose: str) -> Any:
    try:
        with quietly():
            return importlib.import_module(module)
    except (ImportError, OSError) as error:  # soundfile raises OSError without libsndfile
        raise MachineError(
            f"{purpose} needs the hub extra: {str(error).rstrip('.')}. Install it with: "
            'pip install "trtq[hub]"'
        ) from None


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """The libraries advise installing PyTorch, which nothing here needs."""
    earlier = logging.root.manager.disable
    logging.disable(max(earlier, logging.WARNING))
    try:
        yield
    finally:
        logging.disable(earlier)


def is_hub_address(text: str) -> bool:
    """A Path keeps only one of the two slashes."""
    return text.startswith("hf:/")


@dataclass(frozen=True)
class HubAddress:
    """`hf://ORG/NAME@REVISION/PATH`, in which only ORG/NAME is required."""

    repository: str
    revision: str | None = None
    path: str = ""

    @staticmethod
    def parse(text: str) -> HubAddress | None:
        match = _ADDRESS.fullmatch(text)
        if not match or ".." in text.split("/"):
            return None
        return HubAddress(match[1], match[2], (match[3] or "").strip("/"))

    def __str__(self) -> str:
        revision = f"@{self.revision}" if self.revision else ""
        return f"hf://{self.repository}{revision}/{self.path}".rstrip("/")

    def list_files(self) -> list[str]:
        with self._client() as hub:
            return list(hub.list_repo_files(self.repository, revision=self.revision))

    def fetch(self, names: Iterable[str]) -> Path:
        """The local copy of the repository's root. It has those of `names` that exist."""
        log.info("Fetching %s", self)
        patterns = [glob.escape(name) for name in names]
        with self._client() as hub:
            root = hub.snapshot_download(
                self.repository, revision=self.revision, allow_patterns=patterns
            )
        return Path(root)

    @contextlib.contextmanager
    def _client(self) -> Iterator[Any]:
        hub = import_extra("huggingface_hub", f"fetching {self}")
        utils = import_extra("huggingface_hub.utils", f"fetching {self}")
        has_bars = not utils.are_progress_bars_disabled()
        if has_bars and not log.isEnabledFor(logging.INFO):
            utils.disable_progress_bars()
        try:
            with quietly():
                yield hub
        except Exception as error:  # those of its HTTP client share no base class with its own
            cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
            raise InputError(
                f"cannot fetch {self}: {cause.rstrip('.')}. Check the name and the network. A "
                "private or gated model needs `hf auth login`."
            ) from None
        finally:
            if has_bars:
                utils.enable_progress_bars()


def processor_files_in(folder: PurePosixPath) -> list[str]:
    """The names that such files have in `folder` of a repository, and in each folder above it."""
    return [str(each / name) for each in (folder, *folder.parents) for name in PROCESSOR_FILES]
