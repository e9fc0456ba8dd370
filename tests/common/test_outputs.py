"""An output replaces nothing but an earlier output of its own kind that nobody has changed."""

import errno
import os

import pytest

from foresay import InputError
from foresay.common.outputs import check_output, writing_output


@pytest.fixture(autouse=True, params=["extended attributes", "none"])
def file_system(request, monkeypatch, tmp_path_factory):
    def unsupported(*_):
        raise OSError(errno.ENOTSUP, "Operation not supported")

    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
    if request.param == "none":
        monkeypatch.setattr(os, "setxattr", unsupported, raising=False)
        monkeypatch.setattr(os, "getxattr", unsupported, raising=False)


def write_file(path, text, kind="report"):
    with writing_output(path, kind) as draft:
        draft.write_text(text)


def write_folder(path, **files):
    with writing_output(path, "model") as draft:
        draft.mkdir()
        for name, text in files.items():
            (draft / name).write_text(text)


def test_an_output_can_be_written_again_and_leaves_nothing_beside_it(tmp_path):
    write_file(tmp_path / "out", "first")
    write_file(str(tmp_path / "out"), "second")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"out": "second"}


def test_a_users_file_another_kind_and_an_edited_output_are_left_alone(tmp_path):
    (tmp_path / "theirs").write_text("kept")
    write_file(tmp_path / "gate", "kept", kind="gate")
    write_file(tmp_path / "edited", "was.")
    (tmp_path / "edited").write_text("kept")
    for path in list(tmp_path.iterdir()):
        with pytest.raises(InputError, match="not an unchanged report"):
            check_output(path, "report")
        with pytest.raises(InputError, match="not an unchanged report"):
            write_file(path, "new")
        assert path.read_text() == "kept"


def test_a_folder_is_replaced_whole_until_someone_adds_to_it(tmp_path):
    out = tmp_path / "out"
    out.mkdir()
    write_folder(out, a="1")
    write_folder(out, b="2")
    assert [path.name for path in tmp_path.rglob("*")] == ["out", "b"]
    (out / "notes").write_text("mine")
    with pytest.raises(InputError, match="already exists"):
        write_folder(out, c="3")
    assert sorted(path.name for path in out.iterdir()) == ["b", "notes"]


def test_a_file_saved_during_the_work_is_left_alone(tmp_path):
    with pytest.raises(InputError), writing_output(tmp_path / "out", "report") as draft:
        draft.write_text("new")
        (tmp_path / "out").write_text("kept")
    assert (tmp_path / "out").read_text() == "kept"


def test_a_failure_keeps_the_earlier_output_replaceable(tmp_path):
    write_file(tmp_path / "out", "first")
    with pytest.raises(ZeroDivisionError), writing_output(tmp_path / "out", "report") as draft:
        draft.write_text(str(1 / 0))
    assert (tmp_path / "out").read_text() == "first"
    check_output(tmp_path / "out", "report")


def test_a_link_is_written_through_and_impossible_paths_are_named(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "real")
    write_file(tmp_path / "link", "text")
    assert (tmp_path / "link").is_symlink() and (tmp_path / "real").read_text() == "text"
    with pytest.raises(InputError, match="is a file, not a folder"):
        check_output(tmp_path / "real" / "out", "report")
    (tmp_path / "empty").mkdir()
    with pytest.raises(InputError, match="is a folder"):
        write_file(tmp_path / "empty", "text")


def test_a_folder_survives_an_interrupt_while_it_is_replaced(tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    write_folder(tmp_path / "out", a="1")
    monkeypatch.setattr(os, "replace", interrupt)
    with pytest.raises(KeyboardInterrupt):
        write_folder(tmp_path / "out", b="2")
    assert [path.name for path in tmp_path.rglob("*")] == ["out", "a"]
