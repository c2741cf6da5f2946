"""The tables that `headrace tune` saves: one for each card and model shape, in the user's cache or in the package."""

import logging
import re
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from headrace import backends
from headrace.runner.agreement import of_every_rank
from headrace.runner.shape import model_shape
from headrace.user_cache import user_cache, write_whole

if TYPE_CHECKING:
    from headrace.runner.runner import Runner

logger = logging.getLogger(__name__)

SHIPPED = Path(backends.__file__).parent / "triton" / "tiles" / "cards"


class TileTable(msgspec.Struct):
    choices: dict[str, str]  # only the entries whose default was beaten
    # The rest is a record for people.
    model: str = ""
    environment: dict[str, str] = {}
    milliseconds: dict[str, dict[str, dict[str, float]]] = {}  # by entry, option and step


def load_choices(runner: "Runner") -> dict[str, str]:
    """The first rank's table. With different tiles, ranks would round differently, and could route differently."""
    if not runner.backend.has_tile_tables or runner.options.tune:
        return {}
    return of_every_rank(runner, _read_choices(_file_name(runner)))[0]


def save_table(runner: "Runner", table: TileTable) -> Path:
    file = user_cache("tiles") / _file_name(runner)
    write_whole(file, msgspec.json.format(msgspec.json.encode(table)))
    return file


def _read_choices(name: Path) -> dict[str, str]:
    for file in (user_cache("tiles") / name, SHIPPED / name):
        try:
            choices = msgspec.json.decode(file.read_bytes(), type=TileTable).choices
        except (FileNotFoundError, NotADirectoryError):
            continue
        except (OSError, msgspec.DecodeError) as error:
            logger.warning("The tile table %s is ignored: %s", file, error)
            continue
        logger.info("Using the tile table %s", file)
        return choices
    return {}


def _file_name(runner: "Runner") -> Path:
    card = re.sub(r"\W+", "-", runner.backend.environment()["card"]).lower()
    return Path(card, f"{model_shape(runner)}.json")
