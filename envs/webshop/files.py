"""Reading the original's data files."""

import ast
import codecs
import gzip
import lzma
import random
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar

import ijson
from pydantic import BaseModel, TypeAdapter, ValidationError

from ...common.errors import InputError
from .records import Product, ShopRequest

T = TypeVar("T")

SUFFIX_OF_CATALOGUE = {"small": "_1000", "full": ""}
COLOURS_URL = (
    "https://raw.githubusercontent.com/princeton-nlp/WebShop/64fa2a5c15c7daa698b9ac93f5bb5437b634c9bd"
    "/web_agent_site/engine/normalize.py"
)
_OPENERS: dict[str, Any] = {"": open, ".xz": lzma.open, ".gz": gzip.open}
_UNLISTED_PRICE = 100.0


class ShopFiles(NamedTuple):
    products: Path
    attributes: Path
    human_requests: Path | None
    colours: Path


def catalogue_in(folder: Path) -> str:
    present = [name for name, end in SUFFIX_OF_CATALOGUE.items() if _find(folder, f"items_shuffle{end}.json")]
    if len(present) > 1:
        raise InputError(f"{folder} holds both catalogues. Set `catalogue` to one of: {', '.join(present)}.")
    return present[0] if present else "small"


def find_files(folder: Path, catalogue: str) -> ShopFiles:
    def need(name: str) -> Path:
        if path := _find(folder, name):
            return path
        raise InputError(
            f"{folder} has no {name}. Run `foresay data webshop --catalogue {catalogue}` to fetch the "
            f'official files, then set `catalogue` to "{catalogue}" and leave `data` unset.'
        )

    end = SUFFIX_OF_CATALOGUE[catalogue]
    products, attributes = need(f"items_shuffle{end}.json"), need(f"items_ins_v2{end}.json")
    # The original keeps these words in its source, which lies beside the data folder of a checkout.
    colours = _find(folder, "color_words.json", "normalize.py", "../web_agent_site/engine/normalize.py")
    if colours is None:
        raise InputError(
            f"{folder} has no normalize.py, which lists the colour words that the reward uses. "
            f"Save {COLOURS_URL} there, or run `foresay data webshop` to fetch everything."
        )
    return ShopFiles(products, attributes, _find(folder, "items_human_ins.json"), colours)


def _find(folder: Path, *names: str) -> Path | None:
    paths = (folder / f"{name}{packing}" for name in names for packing in _OPENERS)
    return next(filter(Path.is_file, paths), None)


class _OptionValue(BaseModel):
    value: str


class _Listing(BaseModel):
    asin: str
    name: str
    full_description: str
    small_description: list[str] | str
    pricing: str | None = None
    query: str
    product_category: str
    customization_options: dict[str, list[_OptionValue] | None] | str | None


class _Labels(BaseModel):
    attributes: list[str] = ["DUMMY_ATTR"]
    instruction: str | None = None
    instruction_attributes: list[str] | None = None


class _HumanRequest(BaseModel):
    instruction: str
    instruction_attributes: list[str]
    instruction_options: list[str]


def read_products(files: ShopFiles, draws: random.Random) -> Iterator[tuple[Product, list[ShopRequest]]]:
    """Each product with its synthetic request, if it has one. `draws` settles prices given as a range."""
    labels = {
        asin: (each.attributes, each.instruction, each.instruction_attributes)
        for asin, each in _entries(files.attributes, TypeAdapter(_Labels))
    }
    unlabelled = (_Labels().attributes, None, None)
    listings = TypeAdapter(_Listing)
    seen = {"nan"}
    with _json_stream(files.products) as stream:
        for number, fields in enumerate(ijson.items(stream, "item", use_float=True), start=1):
            asin = fields.get("asin") if isinstance(fields, dict) else None
            if isinstance(asin, str) and (asin in seen or len(asin) > 10):
                continue
            place = f"{files.products}, product {number}"
            listing = _validated(listings, fields, place)
            seen.add(listing.asin)
            attributes, text, wanted = labels.pop(listing.asin, unlabelled)
            requests = [ShopRequest(text, wanted, None)] if text is not None and wanted else []
            yield _product(listing, attributes, draws, place), requests
    if len(seen) == 1:
        raise InputError(f"{files.products} holds no products. It must be a JSON list of them.")


def read_human_requests(path: Path) -> dict[str, list[ShopRequest]]:
    return {
        asin: [
            ShopRequest(each.instruction.strip("."), each.instruction_attributes, each.instruction_options)
            for each in requests
            if each.instruction_attributes
        ]
        for asin, requests in _entries(path, TypeAdapter(list[_HumanRequest]))
    }


def read_colours(path: Path) -> list[str]:
    """From a JSON list, or from the list in the original's source, which is parsed and never run."""
    with _json_stream(path) as stream:
        if ".py" in path.suffixes:
            source = re.search(rb"^COLOR_SET = (\[[^\]]*\])", stream.read(), re.MULTILINE)
            words = source and ast.literal_eval(source[1].decode())
        else:
            (words,) = ijson.items(stream, "")
    return _validated(TypeAdapter(list[str]), words, f"{path}, the list of colour words")


def _product(listing: _Listing, attributes: list[str], draws: random.Random, place: str) -> Product:
    try:
        prices = [float(re.sub(r"[^\d.]", "", part)) for part in (listing.pricing or "").split("$")[1:3]]
    except ValueError:
        prices = []
    if listing.pricing and not prices:
        raise InputError(f"{place}: pricing {listing.pricing!r} is not like '$9.99' or '$9.99 - $12.50'.")
    prices = prices or [_UNLISTED_PRICE]
    bullets, options = listing.small_description, listing.customization_options
    return Product(
        asin=listing.asin,
        title=listing.name,
        description=listing.full_description,
        bullets=[bullets] if isinstance(bullets, str) else bullets,
        price_tag=" to ".join(f"${price}" for price in prices),
        price=draws.uniform(*prices) if len(prices) == 2 else prices[0],
        query=listing.query.lower().strip(),
        category=listing.product_category,
        options={
            name.lower(): [each.value.strip().replace("/", " | ").lower() for each in values]
            for name, values in (options.items() if isinstance(options, dict) else ())
            if values is not None
        },
        attributes=attributes,
    )


def _entries(path: Path, shape: TypeAdapter[T]) -> Iterator[tuple[str, T]]:
    with _json_stream(path) as stream:
        for asin, fields in ijson.kvitems(stream, "", use_float=True):
            yield asin, _validated(shape, fields, f"{path}, product {asin}")


def _validated(shape: TypeAdapter[T], fields: object, place: str) -> T:
    try:
        return shape.validate_python(fields)
    except ValidationError as error:
        fault = error.errors()[0]
        field = "".join(
            f"`{name}`: " for name in [part for part in fault["loc"] if isinstance(part, str)][:1]
        )
        raise InputError(f"{place}: {field}{fault['msg']}. Mend it, or fetch the file again.") from error


@contextmanager
def _json_stream(path: Path) -> Iterator[Any]:
    """The full catalogue is 5.5 GB, so files are parsed as they are read."""
    try:
        with _OPENERS.get(path.suffix, open)(path, "rb") as stream:
            # Only `read`: given `readinto`, ijson would go round the decoder.
            yield SimpleNamespace(read=codecs.EncodedFile(stream, "utf-8", "utf-8-sig").read)
    except (ijson.JSONError, UnicodeError, SyntaxError, EOFError, lzma.LZMAError, gzip.BadGzipFile) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(
            f"{path} is not whole JSON in UTF-8 ({cause}). Fetch it again with `foresay data webshop`."
        ) from error
