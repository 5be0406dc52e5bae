import h5py
import numpy as np
import pytest
from scipy import io, sparse

from jaxsocial.errors import UserError
from jaxsocial.sources import multiview

HEADER = """% A comment
@RELATION toy
@attribute size numeric
\t@attribute 'is red' {no,yes}
@attribute shape {round,flat,long}
@attribute note string
@attribute weight integer
@attribute cat {0,1}
@attribute 狗 {1,0}

@data
"""
DENSE = "1.5,yes,flat,'a, b',2.5,1,0\n0,no,round,c,0,0,1\n% mid\n?,no,long,d,4,0,0\n"
SPARSE = "{0 1.5,1 yes,2 flat,3 'a, b',4 2.5,5 1,6 0}\n{3 c}\n{0 ?,2 long,4 4,6 0}\n"
FEATURES = [[1.5, 1, 0, 1, 0, 2.5], [0, 0, 1, 0, 0, 0], [0.75, 0, 0, 0, 1, 4]]
XML = """<labels xmlns="http://mulan.sourceforge.net/labels">
<label name="cat"><label name="狗"/></label></labels>"""

_rng = np.random.default_rng(0)
A, B = _rng.normal(size=(7, 3)).astype("f4"), _rng.normal(size=(7, 2)).astype("f4")
Y = np.array([[1, 1, 0, 0], [0, 0, 0, 0], *np.eye(4), [0, 1, 1, 1]])


def read(source, **options):
    contents = multiview.read(source, {"test": 0} | options)
    return contents.schema, list(contents.entries(range(len(contents.names))))


def view(entries, name):
    return np.concatenate([entry.scene.vectors[name] for entry in entries])


def labels(schema, entries):
    names = schema.labels["label"].names
    return [[names[n] for n in entry.scene.labels["label"]] for entry in entries]


def write(path, text):
    path.write_text(text, encoding="utf-8")
    return path


def cell(*arrays):
    cells = np.empty((1, len(arrays)), object)
    for index, array in enumerate(arrays):
        cells[0, index] = array
    return cells


@pytest.mark.parametrize("rows", [DENSE, SPARSE, DENSE.replace("0,no,round,c,0,0,1", "{3 c}")])
def test_arff(tmp_path, rows):
    write(tmp_path / "toy.xml", XML)
    schema, entries = read(write(tmp_path / "toy.arff", "\ufeff" + HEADER + rows))
    np.testing.assert_array_equal(view(entries, "features"), FEATURES)
    assert labels(schema, entries) == [["cat"], ["狗"], []]
    assert schema.labels["label"].multi


@pytest.mark.parametrize(
    ("relation", "options"),
    [("'toy: -C -2'", {}), ("toy", {"labels": 2}), ("toy", {"labels": "cat,狗"})],
)
def test_other_ways_to_name_labels(tmp_path, relation, options):
    path = write(tmp_path / "toy.arff", HEADER.replace("toy", relation) + DENSE)
    assert labels(*read(path, **options)) == [["cat"], ["狗"], []]


WEKA = r"""@relation songs: -C -2 % unquoted
@attribute 'pitch \% \\ max'	REAL [0, 9]
@attribute 'band\'s'{'\'(-inf-2]\'','\'(2-inf)\''} % from Discretize
@attribute day date 'yyyy-MM-dd'
@attribute "Ross's \"Gull\""{0.0 1.0}
@Attribute tern{f, t}
@data
1.5,'\'(2-inf)\'',2020-01-02,1.0,f % a remark, with a comma
2	'\'(-inf-2]\''	?	0.0 t
"""


@pytest.mark.parametrize("name", [None, "Ross's &quot;Gull&quot;", r"Ross's \&quot;Gull\&quot;"])
def test_arff_in_all_of_wekas_syntax(tmp_path, name):
    if name:
        write(tmp_path / "a.xml", f'<labels><label name="{name}"/><label name="tern"/></labels>')
    schema, entries = read(write(tmp_path / "a.arff", WEKA))
    assert labels(schema, entries) == [['Ross\'s "Gull"'], ["tern"]]
    assert view(entries, "features").tolist() == [[1.5, 1], [2, 0]]
    assert schema.tables["attributes"][:, 0].tolist() == ["pitch % \\ max", "band's"]
    # Arrays runs may hold the names with their backslashes.
    schema.tables["attributes"] = np.array([(r"pitch \% \\ max", ""), (r"band\'s", "'(2-inf)'")])
    [(_, first), _] = multiview.read_inputs(tmp_path / "a.arff", schema)
    assert first.vectors["features"].tolist() == [[1.5, 1]]


def test_a_last_nominal_attribute_is_the_class(tmp_path):
    text = "@relation r\n@attribute x real\n@attribute c {b,a}\n@data\n1,a\n2,b\n3,?\n"
    schema, entries = read(write(tmp_path / "one.arff", text))
    assert labels(schema, entries[:2]) == [["a"], ["b"]] and not entries[2].scene.labels
    assert not schema.labels["label"].multi


def test_official_splits_are_matched_by_name_and_filled_from_training(tmp_path):
    header = "@relation r\n" + "@attribute {} {}\n" * 4 + "@data\n"
    kinds = ["x", "real", "c", "{p,q}", "cat", "{0,1}", "狗", "{0,1}"]
    write(tmp_path / "r-train.arff", header.format(*kinds) + "1,p,1,1\n3,q,0,1\n")
    swapped = ["c", "{q,p}", "x", "real", "狗", "{0,1}", "cat", "{0,1}"]
    write(tmp_path / "r-test.arff", header.format(*swapped) + "q,?,0,1\np,100,0,0\n")
    write(tmp_path / "r.arff", "everything, which is not read")
    write(tmp_path / "r.xml", XML)
    schema, entries = read(tmp_path)
    assert [entry.split for entry in entries] == ["train", "train", "test", "test"]
    assert view(entries, "features").tolist() == [[1, 0], [3, 1], [2, 1], [100, 0]]
    assert labels(schema, entries)[2] == ["cat"]


def test_views_by_columns_and_inputs_without_labels(tmp_path):
    path = write(tmp_path / "toy.arff", HEADER + DENSE)
    schema, entries = read(path, labels=2, views={"size": "0", "rest": "2-3, 1"})
    assert "size" not in entries[2].scene.vectors
    np.testing.assert_array_equal(view(entries, "rest"), np.array(FEATURES)[:, 1:])
    bare = HEADER.replace("@attribute cat {0,1}\n@attribute 狗 {1,0}\n", "") + "7,yes,flat,e,?\n"
    [(name, record)] = multiview.read_inputs(write(tmp_path / "new.arff", bare), schema)
    assert name.endswith("new.arff#0") and record.vectors["size"].tolist() == [[7]]
    np.testing.assert_allclose(record.vectors["rest"], [[1, 0, 1, 0, 6.5 / 3]])


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (HEADER + DENSE, {}, "Say which attributes are labels"),
        (HEADER + DENSE, {"labels": "cats"}, "Did you mean 'cat'"),
        (HEADER + DENSE, {"labels": 3}, "'weight' must be 0 or 1"),
        (HEADER + DENSE, {"labels": 2, "views.a": "1-4"}, "count from 0 to 3"),
        (HEADER + DENSE.replace("flat", "odd"), {"labels": 2}, "line 12: A value is not among"),
        (HEADER + DENSE.replace("0,no,round,", "no,"), {"labels": 2}, "line 13: The row needs"),
        (HEADER + DENSE.replace("1.5", "big"), {"labels": 2}, "line 12: A numeric"),
        (HEADER + DENSE.replace("1.5", "inf"), {"labels": 2}, "#0: 'features' holds infinity"),
        (HEADER + DENSE, {"labels": 2, "samples": "rows"}, "samples has no effect"),
        (HEADER.replace("shape", "size") + DENSE, {}, "line 5: An earlier attribute"),
        (HEADER.replace("'is red'", "is red") + DENSE, {}, "line 4: Write @attribute"),
        (HEADER + DENSE.replace("'a, b'", r"'\q'"), {"labels": 2}, "line 12"),
        (HEADER, {}, "no rows"),
        ("a,b\n1,2\n", {}, "Not ARFF"),
    ],
)
def test_arff_mistakes(tmp_path, text, options, message):
    with pytest.raises(UserError, match=message):
        read(write(tmp_path / "toy.arff", text), **options)


def save_v73(path, arrays):
    with h5py.File(path, "w", userblock_size=512) as file:
        cells = [
            file.create_dataset(f"#refs#/{n}", data=x.T).ref for n, x in enumerate(arrays["X"][0])
        ]
        file["X"] = np.array(cells, h5py.ref_dtype)[:, None]
        truth, group = sparse.csc_array(arrays["Y"]), file.create_group("Y")
        group.attrs["MATLAB_sparse"] = truth.shape[0]
        group["data"], group["ir"], group["jc"] = truth.data, truth.indices, truth.indptr
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")


@pytest.mark.parametrize(
    ("save", "name", "arrays"),
    [
        (io.savemat, "a.mat", {"X": cell(A, B), "Y": Y, "idx": np.ones((7, 5))}),
        (io.savemat, "a.mat", {"X": cell(A.T, sparse.csc_array(B.T * 1.0)), "target": 2 * Y.T - 1}),
        (io.savemat, "a.MAT", {"data": {"X1": A, "X2": B.T, "labels": Y.T}}),
        (save_v73, "a.mat", {"X": cell(A, B), "Y": Y}),
        (lambda p, a: np.savez(p, **a), "a.npz", {"X1": A, "X2": B, "y": Y > 0, "noisy_labels": Y}),
    ],
)
def test_matrices_lie_either_way(tmp_path, save, name, arrays):
    save(tmp_path / name, arrays)
    schema, entries = read(tmp_path / name)
    assert list(schema.views) == ["X1", "X2"]
    np.testing.assert_array_equal(np.c_[view(entries, "X1"), view(entries, "X2")], np.c_[A, B])
    assert labels(schema, entries) == [list(map(str, np.flatnonzero(row))) for row in Y]
    inputs = [record for _, record in multiview.read_inputs(tmp_path / name, schema)]
    np.testing.assert_array_equal(np.concatenate([item.vectors["X2"] for item in inputs]), B)


def test_splits_within_a_file_and_numbered_classes(tmp_path):
    classes = np.array([10, 2, 1, 2, 10, 1, 2.0])[:, None]
    arrays = {"x1_train": A[:5], "x1_test": A[5:], "gt_train": classes[:5], "gt_test": classes[5:]}
    io.savemat(tmp_path / "a.mat", arrays)
    schema, entries = read(tmp_path / "a.mat")
    assert [entry.split for entry in entries] == ["train"] * 5 + ["test"] * 2
    assert schema.labels["label"].names == ("1", "2", "10") and not schema.labels["label"].multi
    assert labels(schema, entries)[4:] == [["10"], ["1"], ["2"]]
    np.testing.assert_array_equal(view(entries, "x1"), A)


TRAIN, TEST = slice(4), slice(4, None)  # which makes the test split of A square


def both(*names):
    return dict(zip(names, (A[TRAIN], Y[TRAIN, :2], A[TEST], Y[TEST, :2]), strict=True))


def in_cells(make):
    return {"train": make(A[TRAIN], Y[TRAIN, :2]), "test": make(A[TEST], Y[TEST, :2])}


CELLS = in_cells(lambda x, y: cell(x.T, 2 * y.T - 1))
NAMED = both("train_data", "train_tags", "test_data", "test_tags")


@pytest.mark.parametrize(
    ("arrays", "options"),
    [
        (CELLS, {}),
        (CELLS, {"labels": "train2", "views.a": "train1"}),
        (CELLS, {"labels": "data2", "views.a": "test1:0-2"}),
        (in_cells(lambda x, y: cell(y, x)), {}),
        (in_cells(lambda x, y: cell(cell(x), y)), {}),
        (in_cells(lambda x, y: {"X": x, "Y": y}), {}),
        ({"all": in_cells(lambda x, y: {"X": x, "Y": y})}, {}),
        (NAMED, {"labels": "train_tags", "views.a": "train_data"}),
        (NAMED, {"labels": "tags"}),
        (both("train_data", "train_target", "test_data", "test_target"), {}),
        (both("Xtrain", "Ytrain", "Xtest", "Ytest"), {"labels": "Ytrain"}),
        (both("train", "trainLabels", "test", "testLabels"), {}),
        (both("Xtr", "Ytr", "Xte", "Yte"), {}),
        (both("X", "Y", "X_test", "Y_test"), {}),
        (both("X", "Y", "Xt", "Yt"), {}),
        ({"X": A, "Y": Y[:, :2], "train_idx": [4, 2, 3, 1], "testIdx": [5, 7, 6]}, {}),
        (
            {"X": A, "Y": Y[:, :2], "train_mask": np.arange(7) < 4, "test_mask": np.arange(7) > 3},
            {},
        ),
    ],
)
def test_a_matlab_files_own_splits(tmp_path, arrays, options):
    io.savemat(path := tmp_path / "a.mat", arrays)
    schema, entries = read(path, **options)
    [name] = schema.views
    assert [entry.split for entry in entries] == ["train"] * 4 + ["test"] * 3
    np.testing.assert_array_equal(view(entries, name), A)
    assert labels(schema, entries) == [list(map(str, np.flatnonzero(row))) for row in Y[:, :2]]
    inputs = [record.vectors[name] for _, record in multiview.read_inputs(path, schema)]
    np.testing.assert_array_equal(np.concatenate(inputs), A)


def test_a_file_for_each_split_and_square_test_labels(tmp_path):
    io.savemat(tmp_path / "train.mat", {"Xtrain": B[:5], "Ytrain": Y[:5].T})
    io.savemat(tmp_path / "test.mat", {"Xtest": B[3:], "Ytest": Y[3:].T})
    schema, entries = read(tmp_path)
    assert labels(schema, entries[5:]) == [list(map(str, np.flatnonzero(row))) for row in Y[3:]]
    assert len(list(multiview.read_inputs(tmp_path / "test.mat", schema))) == 4
    _, entries = read(tmp_path / "train.mat", test=0.2)
    assert [entry.split for entry in entries].count("test") == 1


def test_every_advised_array_works_as_labels(tmp_path):
    wide = np.c_[A, B]
    cells = {s: cell(wide[r], Y[r, :2], Y[r, 2:]) for s, r in (("train", TRAIN), ("test", TEST))}
    io.savemat(path := tmp_path / "a.mat", cells)
    with pytest.raises(UserError, match=r": labels=data2 or labels=data3\.$"):
        read(path)
    assert list(read(path, labels="data2")[0].views) == ["data1", "data3"]
    assert list(read(path, labels="data3")[0].views) == ["data1", "data2"]


@pytest.mark.parametrize(
    "options", [{"test": 0.3}, {"validation": 0.1}, {"split_seed": 1}, {"labels": "Y,X"}]
)
def test_keys_without_effect_are_refused(tmp_path, options):
    np.savez(tmp_path / "a.npz", **both("Xtrain", "Ytrain", "Xtest", "Ytest"))
    with pytest.raises(UserError, match=f"{next(iter(options))} (has no effect|takes the name)"):
        read(tmp_path / "a.npz", **options)


def test_missing_views_names_and_folds(tmp_path):
    present, holed = np.ones((7, 2)), A.copy()
    present[1, 1], holed[2] = 0, np.nan
    np.savez(tmp_path / "a.npz", a=holed, b=B, labels=Y, present=present, label_names=list("wxyz"))
    schema, entries = read(tmp_path / "a.npz", folds=3, test=0.3)
    assert [list(entry.scene.vectors) for entry in entries[:3]] == [["a", "b"], ["a"], ["b"]]
    assert labels(schema, entries)[0] == ["w", "x"]
    assert sorted(entry.group for entry in entries) == list("0001122")
    assert [entry.split for entry in entries].count("test") == 2
    np.savez(tmp_path / "one.npz", b=B[0])
    [(_, record)] = multiview.read_inputs(tmp_path / "one.npz", schema)
    assert list(record.vectors) == ["b"] and (record.vectors["b"] == B[:1]).all()


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": np.array([A, None], object), "y": Y}, "never unpickled"),
        ({"x": A}, "None of its arrays"),
        ({"x": A, "z": B, "tags": Y}, r"holds the labels: labels=tags\.$"),
        ({"x": A, "y": Y[:6]}, "fit no view"),
        ({"x": A, "z": B[:5], "y": Y}, "'z' does not have 7 samples"),
        ({"x": np.eye(7), "y": Y}, "samples=rows"),
        ({"x": A, "y": Y - np.eye(7, 4)}, "0 and 1 or of -1"),
        ({"x": A, "y": A[:, 0]}, "a class for each sample"),
        ({"x_train": A, "y_train": Y, "x_test": B, "y_test": Y}, "test split has the views"),
    ],
)
def test_matrix_mistakes(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(UserError, match=message):
        read(tmp_path / "a.npz")


@pytest.mark.parametrize("length", [0, 60, 200])
def test_a_cut_matlab_file_is_refused(tmp_path, length):
    io.savemat(path := tmp_path / "a.mat", {"x": A, "y": Y})
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(UserError, match="Not a readable MATLAB file"):
        read(path)


def test_label_vectors_from_glove(tmp_path):
    np.savez(path := tmp_path / "a.npz", x=A, y=np.arange(7) % 2)
    names = write(tmp_path / "names.csv", "label,name\n1,Play-Guitarr\n0,hotDog\n")
    glove = write(
        tmp_path / "g.txt", "Dog 9 9\ndog 1 2\nhot dog 7 7\nhot 3 0\n\nplay 0 1\nPlay 5 5\n"
    )
    schema, _ = read(path, label_names=names, label_vectors=glove)
    assert schema.labels["label"].names == ("hotDog", "Play-Guitarr")
    assert schema.tables["label_vectors.label"].tolist() == [[2, 1], [0, 1]]
    with pytest.raises(UserError, match="labels are numbers"):
        read(path, label_vectors=glove)
    with pytest.raises(UserError, match="no word of the label 'Play-Guitarr'"):
        read(path, label_names=names, label_vectors=write(glove, "dog 1 2\n"))


def test_label_vectors_from_clip(tmp_path, real_data):
    np.savez(tmp_path / "a.npz", x=A, y=Y, label_names=["dog", "puppy", "guitar", "violin"])
    vectors = read(tmp_path / "a.npz", label_vectors="clip")[0].tables["label_vectors.label"]
    assert np.argsort(-np.corrcoef(vectors))[:, 1].tolist() == [1, 0, 3, 2]


def test_the_two_files_of_emotions_agree(real_data):
    folder = real_data / "multilabel"
    _, ours = read(folder / "emotions", views={"Timbre": "0-63", "Rhythmic": "64-71"})
    schema, theirs = read(folder / "emotions.mat")
    assert {name: item.width for name, item in schema.views.items()} == {
        "Rhythmic": 8,
        "Timbre": 64,
    }
    assert [entry.split for entry in ours].count("test") == 202
    sets = (sorted(e.scene.labels["label"].tolist() for e in item) for item in (ours, theirs))
    assert next(sets) == next(sets)
