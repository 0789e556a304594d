from pathlib import Path

import pytest

from unghost import UnghostError
from unghost._utils.storage import Storage, is_url


def test_what_is_a_url():
    urls = ["s3://b/k", "memory://a", "zip::s3://b/k.zip", "HTTPS://x/a.jpg", Path("gs://b/k")]
    paths = ["photos", "C://photos", "cam::1.jpg", "s3/a.jpg", Path("/a/s3://b")]
    assert list(filter(is_url, [*urls, *paths])) == urls


def test_a_url_given_as_a_path_makes_no_local_folder():
    with pytest.raises(UnghostError, match="pass it as a string"):
        Storage(Path("s3://bucket/audit"))
