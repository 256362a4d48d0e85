import csv
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mia_eval import InputError
from mia_eval.data.lists import read_list
from mia_eval.data.sets import ImageSet
from tests.helpers import random_images, save_images

CLEAN = "file,label\nimg/a.png,1\nimg/b c.png,10\nimg/d.png,2\n"
EXPECTED = [("img/a.png", "1"), ("img/b c.png", "10"), ("img/d.png", "2")]


def read(tmp_path, text, column=None):
    (tmp_path / "list.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_list(tmp_path / "list.csv", column, labelled=True)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", ";") + ";\n\n",
        "sep=;\n" + CLEAN.replace(",", " ; "),
        CLEAN.replace(",", "\t").replace("/", "\\"),
        CLEAN.replace(",", " ").partition("\n")[2],
        CLEAN.partition("\n")[2].replace("\n", ",,\n"),
        CLEAN.replace("label\n", "label\n(relative),(from 1)\n"),
        "Training images\n\n" + CLEAN + CLEAN,
        'label,file\n1.0,"img/a.png"\n1e1,"img/b c.png"\n2.000e+00,img/d.png',
        "file;label\nimg/a.png;1,0\nimg/b c.png;10,0\nimg/d.png;2,0\n",
        ",Image,Width,Class ID\n0,img/a.png,5,1\n1,img/b c.png,6,10\n2,img/d.png,7,2\n",
    ],
)
def test_a_list_as_people_save_it(tmp_path, text):
    assert [(str(row.file), row.label) for row in read(tmp_path, text)[0]] == EXPECTED


def test_celebas_attributes_are_labels_together_or_one_at_a_time(tmp_path):
    text = "2\nBald Smiling Young \n1.jpg -1  1  1\n2.jpg  1 -1 -1\n"
    rows, tags = read(tmp_path, text)
    assert (tags, [row.tags for row in rows]) == (("Bald", "Smiling", "Young"), [("Smiling", "Young"), ("Bald",)])
    assert [row.label for row in read(tmp_path, text, "Smiling")[0]] == ["1", "-1"]


def test_a_column_of_subjects(tmp_path):
    (row,) = read(tmp_path, "Patient ID,file,diagnosis\n007,a.png,benign")[0]
    assert (row.label, row.subject) == ("benign", "007")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "names no image"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (CLEAN + "img/e.png,\n", "line 5: the label is missing"),
        (CLEAN + "Total,13\n", "line 5: 'Total' is not an image"),
        ("file,label,patient\na.png,,7", "line 2: the label is missing"),
        (CLEAN + "img/a.png,7\n", "line 5: img/a.png is listed again"),
        (CLEAN + '"img/e.png,7\n', "quotes"),
        ("file,colour,shape\na.png,red,round", "data.label=NAME, from: colour, shape"),
        ("a.png\nb.png", "no column for the label"),
    ],
)
def test_an_ambiguous_list_names_the_cause(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, text)


@given(
    st.lists(st.text('ab é,;"\t|', min_size=1, max_size=6).map(lambda text: f"x{text}x"), min_size=1, max_size=4),
    st.sampled_from(",;\t"),
    st.booleans(),
)
def test_whatever_the_csv_module_writes_is_read_back(tmp_path_factory, labels, delimiter, header):
    rows = [[f"{number}.jpg", label] for number, label in enumerate(labels)]
    with (path := tmp_path_factory.getbasetemp() / "list.csv").open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file, delimiter=delimiter).writerows([["file", "label"]] * header + rows)
    assert [row.label for row in read_list(path, None, labelled=True)[0]] == labels


def test_the_files_are_found_or_asked_for(tmp_path):
    folder = save_images(tmp_path / "elsewhere" / "img", random_images(2, 8))
    (tmp_path / "lists").mkdir()
    (path := tmp_path / "lists" / "list.txt").write_text("0000.png a\n0001.png b\n0002.png b\n")
    with pytest.raises(InputError, match=r"data\.images"):
        ImageSet.open(path, labelled=True)
    for place in (folder, shutil.make_archive(tmp_path / "img", "zip", folder.parent)):
        images = ImageSet.open(path, labelled=True, images=place)
        assert (list(images.classes), len(images.unreadable)) == (["a", "b"], 1)
