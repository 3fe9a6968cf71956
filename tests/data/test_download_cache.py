import hashlib
import os

import pooch
import pytest

from orchestrator.data.read.sources import download
from orchestrator.errors import UserError

ADDRESS = "https://user:madeUp4711@data.invalid/rows.csv?token=madeUp4711"
CONTENT = b"x,y\n1,a\n"
CHECKSUM = hashlib.sha256(CONTENT).hexdigest()


@pytest.fixture
def requested(monkeypatch):
    """The addresses that were asked for. Each gives CONTENT."""
    addresses = []

    def write(_downloader, address, file, _registry):
        addresses.append(address)
        with open(file, "wb") as stream:
            stream.write(CONTENT)

    monkeypatch.setattr(pooch.HTTPDownloader, "__call__", write)
    return addresses


def test_a_file_that_an_earlier_release_cached_is_found(tmp_path, requested):
    home = hashlib.sha256(b"https://data.invalid/rows.csv").hexdigest()[:16]
    path = tmp_path / home / hashlib.sha256(b"token=madeUp4711").hexdigest()[:16] / "rows.csv"
    path.parent.mkdir(parents=True)
    path.write_bytes(CONTENT)
    assert download.fetched(ADDRESS, tmp_path, CHECKSUM).path == path
    assert not requested


def test_a_checked_file_is_hashed_again_only_when_it_has_changed(tmp_path, requested, monkeypatch):
    path = download.fetched(ADDRESS, tmp_path, CHECKSUM).path
    with monkeypatch.context() as patch:
        patch.delattr(pooch, "retrieve")
        download.fetched(ADDRESS, tmp_path, CHECKSUM)
    path.write_bytes(b"damaged")
    assert download.fetched(ADDRESS, tmp_path, CHECKSUM).path.read_bytes() == CONTENT
    assert requested == [ADDRESS, ADDRESS]


def test_a_wrong_checksum_keeps_no_file_and_shows_no_credential(tmp_path, requested):
    with pytest.raises(UserError, match=CHECKSUM) as refusal:
        download.fetched(ADDRESS, tmp_path, "0" * 64)
    assert "madeUp4711" not in str(refusal.value)
    assert not [path for path in tmp_path.rglob("[!.]*") if path.is_file()]


def test_a_download_clears_a_killed_one_and_has_the_usual_permissions(tmp_path, requested):
    leftover = tmp_path / "named" / "tmpa1b2c3d4"
    leftover.parent.mkdir()
    leftover.touch()
    usual_mode = os.stat(leftover).st_mode
    path = download.fetched("https://data.invalid/rows.csv", tmp_path, folder="named").path
    assert not leftover.exists()
    assert path.stat().st_mode == usual_mode
