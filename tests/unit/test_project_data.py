"""The projects' files, as people save them."""

import csv

import pytest

from projects.seq2seq import read_pairs
from projects.text import Windows, passages_of

PAIRS = [('say "hi"', "a, b"), ("plain", '5" disk')]


@pytest.mark.parametrize("quoting", [csv.QUOTE_ALL, csv.QUOTE_MINIMAL])
def test_quoted_tsv_reads_as_a_plain_one(tmp_path, quoting):
    with (tmp_path / "quoted").open("w", newline="") as file:
        csv.writer(file, "excel-tab", quoting=quoting).writerows(PAIRS)
    assert read_pairs(tmp_path / "quoted") == PAIRS


def test_quotes_that_are_part_of_the_text_stay(tmp_path):
    pairs = [*PAIRS, ('"Hi," she said', 'an open " mark'), ('"unclosed', "x")]
    (tmp_path / "plain").write_text("".join(f"{source}\t{target}\n" for source, target in pairs))
    assert read_pairs(tmp_path / "plain") == pairs


def test_text_saved_on_windows_gives_the_same_windows(tmp_path):
    def windows(**options):
        (tmp_path / "text").write_text("".join(f"líne {number}\n" for number in range(999)), **options)
        return [
            x.tolist()
            for x, _ in Windows(passages_of(str(tmp_path / "text"), 0)[0], lambda text: list(text.encode()), 16)
        ]

    assert windows(encoding="utf-8") == windows(encoding="utf-8-sig", newline="\r\n") != []
