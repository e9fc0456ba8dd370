"""`foresay data`, against a server on this machine."""

import hashlib
import io
import shutil
import tarfile
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from types import SimpleNamespace

import gymnasium
import pytest
from typer.testing import CliRunner

from foresay import fetch_data
from foresay.common.errors import InputError
from foresay.envs.alfworld import install as alfworld
from foresay.envs.webshop import install as webshop
from foresay.envs.webshop.env import WebShopEnv
from foresay.scripts.cli import app
from tests.envs.samples import HEAT, PLACE, listing, write_game, write_games, write_shop


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FORESAY_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves its `folder`, notes what was `asked` for, and stops each file in `cut_short` halfway, once."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    site = SimpleNamespace(folder=tmp_path / "site", asked=[], cut_short=set())
    site.folder.mkdir()

    class Handler(SimpleHTTPRequestHandler):
        def copyfile(self, source, outputfile):
            name, content = self.path[1:], source.read()
            site.asked.append(name)
            outputfile.write(content[: len(content) // 2] if name in site.cut_short else content)
            site.cut_short.discard(name)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=site.folder)) as http:
        Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        site.url = f"http://127.0.0.1:{http.server_port}"
        yield site
        http.shutdown()


def served_by(server, file):
    """The official file's entry, pointed at the server's file of that name."""
    checksum = file.sha256 and hashlib.sha256((server.folder / file.name).read_bytes()).hexdigest()
    return file._replace(url=f"{server.url}/{file.name}", sha256=checksum)


@pytest.fixture
def games_online(server, tmp_path, monkeypatch):
    shutil.make_archive(str(server.folder / alfworld.GAMES.name[:-4]), "zip", write_games(tmp_path / "games"))
    monkeypatch.setattr(alfworld, "GAMES", served_by(server, alfworld.GAMES))


@pytest.fixture
def shop_online(server, monkeypatch):
    write_shop(server.folder, [listing(f"MUG{number}", "Mug") for number in range(20)])
    (server.folder / "items_human_ins.json").write_text("{}")
    (server.folder / "normalize.py").write_text("COLOR_SET = ['red']")
    files = tuple(served_by(server, file) for file in webshop.OFFICIAL_FILES["small"])
    monkeypatch.setitem(webshop.OFFICIAL_FILES, "small", files)


def installed_games(cache):
    return sorted(
        path.parent.parent.name for path in cache.glob("alfworld/json_2.1.1/train/*/*/game.tw-pddl")
    )


def test_alfworld_is_fetched_once_and_is_then_the_default(server, games_online, cache):
    result = CliRunner().invoke(app, ["data", "alfworld"])
    assert "json_2.1.3_tw-pddl.zip: the official archive\ntrain: 2 solvable games" in result.stdout
    assert "train: 2 solvable games" in fetch_data("alfworld")
    assert server.asked == ["json_2.1.3_tw-pddl.zip"]
    assert not list(cache.rglob("*.zip*"))
    assert "mug on shelf" in gymnasium.make("foresay/ALFWorld-v0").reset()[0]


def test_webshop_is_fetched_and_indexed_once(server, shop_online, cache):
    assert "items_shuffle_1000.json: the official file" in fetch_data("webshop")
    fetch_data("webshop")
    assert len(server.asked) == 4
    env = WebShopEnv(catalogue="small")
    assert "sturdy mug" in env.reset()[0]
    assert env.catalogue.colours == ["red"]
    assert len([path for path in (cache / "webshop-indexes").iterdir() if path.is_dir()]) == 1


def test_fetching_does_not_change_what_the_default_shop_is(shop_online):
    before = list(WebShopEnv(products=30).task_ids)
    fetch_data("webshop")
    assert list(WebShopEnv(products=30).task_ids) == before


def test_a_broken_download_installs_nothing_and_the_next_keeps_the_finished_files(server, shop_online):
    server.cut_short.add("items_ins_v2_1000.json")
    with pytest.raises(InputError, match=r"Could not fetch .*items_ins_v2_1000"):
        fetch_data("webshop")
    with pytest.raises(InputError, match="foresay data webshop"):
        WebShopEnv(catalogue="small")
    assert "items_ins_v2_1000.json: the official file" in fetch_data("webshop")
    assert server.asked.count("items_shuffle_1000.json") == 1


def test_a_file_with_the_wrong_checksum_is_refused_and_not_kept(server, games_online, cache):
    archive = server.folder / alfworld.GAMES.name
    official = archive.read_bytes()
    archive.write_text("<html>Quota exceeded</html>")
    with pytest.raises(InputError, match="is not the official"):
        fetch_data("alfworld")
    assert not installed_games(cache)
    archive.write_bytes(official)
    assert "the official archive" in fetch_data("alfworld")


def test_a_mirror_is_asked_for_the_official_names(server, games_online, cache):
    (server.folder / "mirror").mkdir()
    with pytest.raises(InputError, match=r"mirror/json_2.1.3_tw-pddl.zip: 404"):
        fetch_data("alfworld", f"{server.url}/mirror/")
    shutil.move(server.folder / alfworld.GAMES.name, server.folder / "mirror")
    fetch_data("alfworld", f"{server.url}/mirror")
    assert installed_games(cache) == [PLACE, HEAT]


@pytest.mark.parametrize("form", ["games", "games/json_2.1.1", "packed", "packed/games.tar.gz"])
def test_games_are_taken_from_a_folder_or_an_archive_and_left_there(tmp_path, cache, form):
    shutil.make_archive(str(tmp_path / "packed" / "games"), "gztar", write_games(tmp_path / "games"))
    assert "not the official archive" in fetch_data("alfworld", tmp_path / form)
    assert installed_games(cache) == [PLACE, HEAT]
    assert (tmp_path / form).exists()


def test_bad_new_games_leave_the_old_ones_in_place(tmp_path, cache):
    fetch_data("alfworld", write_games(tmp_path / "good"))
    broken = write_game(tmp_path / "bad", "train", f"{PLACE}/trial")
    broken.write_text("{")
    with pytest.raises(InputError, match=f"{broken} is not JSON"):
        fetch_data("alfworld", tmp_path / "bad")
    assert installed_games(cache) == [PLACE, HEAT]


def test_a_bad_new_shop_leaves_the_old_one_in_place(tmp_path):
    listings = [listing(f"MUG{number}", "Mug") for number in range(20)]
    assert "read, but not the official file" in fetch_data("webshop", write_shop(tmp_path / "good", listings))
    before = list(WebShopEnv(catalogue="small").task_ids)
    with pytest.raises(InputError, match=f"{tmp_path}/bad/items_shuffle_1000.json, product 1"):
        fetch_data("webshop", write_shop(tmp_path / "bad", [listing("A", None)]))
    assert list(WebShopEnv(catalogue="small").task_ids) == before


def test_no_member_of_an_archive_lands_outside(tmp_path):
    with zipfile.ZipFile(tmp_path / "games.zip", "w") as archive:
        archive.writestr("../../../outside", "x")
    with tarfile.open(tmp_path / "games.tar", "w") as archive:
        archive.addfile(tarfile.TarInfo("../../../outside"), io.BytesIO())
    for name in ("games.zip", "games.tar"):
        with pytest.raises(InputError, match=name):
            fetch_data("alfworld", tmp_path / name)
    assert not list(tmp_path.rglob("outside"))


@pytest.mark.parametrize(
    ("name", "source", "catalogue", "message"),
    [
        ("textworld", ".", None, "alfworld, webshop"),
        ("alfworld", "absent", None, "no such file or folder"),
        ("alfworld", ".", None, "holds neither"),
        ("alfworld", ".", "full", "Only WebShop"),
        ("webshop", ".", "huge", "small, full"),
        ("webshop", ".", None, "has no items_shuffle_1000.json"),
    ],
)
def test_a_bad_argument_says_how_to_mend_it(tmp_path, name, source, catalogue, message):
    with pytest.raises(InputError, match=message):
        fetch_data(name, tmp_path / source, catalogue)


def test_the_one_official_file_among_the_public_data_has_its_checksum(public_data):
    attributes = webshop.OFFICIAL_FILES["small"][1]
    assert attributes.matches(public_data / "webshop" / attributes.name)
