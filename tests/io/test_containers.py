"""Encodings, compression and archives."""

import bz2
import gzip
import io
import lzma
import tarfile
import zipfile
from compression import zstd

import polars as pl
import pytest
import xlsxwriter

from incrowd import UserError
from incrowd.io import limits
from incrowd.io.read import read_table

TOWNS = {
    "cp1251": "Москва,Казань,Самара,Пермь",
    "gbk": "北京,上海,广州,深圳",
    "shift_jis": "東京,大阪,名古屋,札幌",
    "iso8859_2": "Łódź,Kraków,Gdańsk,Poznań,Wrocław,Świdnica,Elbląg",
    "cp1252": "Málaga,Besançon,São Paulo,Genève,Tromsø",
    "utf_8": "Łódź,北京,Genève",
}
CONTENT = b"id,town\n" + b"1,Oslo\n" * 9


def make_towns(encoding):
    towns = TOWNS[encoding].split(",") * 20
    return pl.DataFrame({"id": map(str, range(len(towns))), "channel": "store", "town": towns})


def make_zip(members):
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return content.getvalue()


def make_tar():
    with tarfile.open(fileobj=(content := io.BytesIO()), mode="w") as archive:
        archive.addfile(tarfile.TarInfo("a.csv"))
    return content.getvalue()


COMPRESSORS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": zstd.compress,
    "zip": lambda data: make_zip({"export/": b"", "export/a.csv": data, "__MACOSX/._a.csv": b"x"}),
}


@pytest.fixture
def read(tmp_path):
    def read_bytes(content, **options):
        (tmp_path / "table").write_bytes(content)
        return read_table(tmp_path / "table", **options).collect()

    return read_bytes


@pytest.mark.parametrize("encoding", TOWNS)
@pytest.mark.parametrize("invalid_row", [b"", b"-1,store,\x81\n", b"-1,store,\xc3\xa9\n"])
def test_encoding_is_detected_despite_one_invalid_row(read, encoding, invalid_row):
    expected = make_towns(encoding)
    table = read(expected.write_csv().encode(encoding) + invalid_row)
    assert table.head(expected.height).equals(expected)


@pytest.mark.parametrize(
    "words", ["Genève Orléans Nîmes", "crème pâté bière", "Århus Tromsø Malmö"]
)
def test_ascii_columns_do_not_outweigh_accented_cells(read, words):
    cells = words.split() * 50
    rows = [f"C{n:05};2023-06-01;{cell};0.{n:02};paid search" for n, cell in enumerate(cells)]
    content = "\n".join(["id;day;word;spend;channel", *rows]).encode("cp1252")
    assert read(content)["word"].to_list() == cells


def test_encoding_is_detected_after_megabytes_of_ascii(read):
    assert read(CONTENT + b"1,Oslo\n" * 400_000 + b"2,Z\xfcrich\n")["town"][-1] == "Zürich"


@pytest.mark.parametrize("cell", ["£12", "12 €", "5°C", "Köln", "Sí"])
def test_lone_windows_character_is_decoded(read, cell):
    assert read(("id,note\n" + f"1,{cell}\n" * 9).encode("cp1252")).row(0) == ("1", cell)


def test_stated_encoding_is_used_and_validated(read):
    assert read("id,town\n1,Αθήνα\n".encode("cp1253"), encoding="cp1253").row(0) == ("1", "Αθήνα")
    for name in ("latin-99", "base64"):
        with pytest.raises(UserError, match=f"`encoding=` .* not '{name}'"):
            read(CONTENT, encoding=name)


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_compressed_file_is_read_within_limit(read, monkeypatch, suffix):
    compress = COMPRESSORS[suffix]
    assert read(compress(CONTENT)).rows() == [("1", "Oslo")] * 9
    with pytest.raises(UserError, match="Cannot read"):
        read(compress(CONTENT)[:-12])
    monkeypatch.setattr(limits, "BASE_DECOMPRESSED_BYTES", 0)
    with pytest.raises(UserError, match="which is the limit"):
        read(compress(CONTENT + b"1" * 2**21))


@pytest.mark.parametrize("compression", ["uncompressed", "lz4", "zstd"])
def test_feather_is_read(read, compression):
    expected = make_towns("utf_8")
    assert read(expected.write_ipc(None, compression=compression).getvalue()).equals(expected)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (make_zip({"a.csv": CONTENT, "b.csv": CONTENT}), "holds 2 files"),
        (make_zip({}), "holds 0 files"),
        (make_zip({"a.zip": make_zip({"a.csv": CONTENT})}), "nested archive"),
        (gzip.compress(make_tar()), "tar archive"),
        (b"7z\xbc\xaf\x27\x1c\0\4", "7z archive"),
        (b"Rar!\x1a\x07\x01\0", "RAR archive"),
    ],
    ids=range(6),
)
def test_other_archives_are_refused_with_cause(read, content, message):
    with pytest.raises(UserError, match=message):
        read(content)


@pytest.mark.parametrize("error", [b"#SPILL!", b"#CALC!", b"#GETTING_DATA"])
def test_error_cell_in_workbook_is_missing(read, error):
    with xlsxwriter.Workbook(content := io.BytesIO()) as book:
        sheet = book.add_worksheet()
        for index, row in enumerate([["id", "rate"], [1, 2], [3]]):
            sheet.write_row(index, 0, row)
        sheet.write_formula(2, 1, "=1/0", None, "#REF!")
    with zipfile.ZipFile(content) as archive:
        members = {n: archive.read(n).replace(b"#REF!", error) for n in archive.namelist()}
    assert read(make_zip(members)).rows() == [("1", "2"), ("3", None)]


@pytest.mark.parametrize("first_line", ["{}", '[{"id": 1}]', '{"id": '])
@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
def test_first_line_does_not_decide_between_json_and_json_lines(tmp_path, name, first_line):
    (tmp_path / name).write_text(first_line + '\n{"id": 7}' * 9 + '\n{"id": 7,}')
    assert read_table(tmp_path / name).collect()["id"].drop_nulls().to_list() == ["7"] * 10
