"""A Strategy takes the convenient spellings of its lists, and stores tuples."""

import pytest

from maingrad import MaingradError, Strategy


@pytest.mark.parametrize(
    ("name", "given", "stored"),
    [
        ("keep_fp32", "*.norm", ("*.norm",)),
        ("blocks", ["a", "b"], ("a", "b")),
        ("pp_cuts", 3, (3,)),
        ("tp_plan", {"*.up": "colwise"}, ("*.up=colwise",)),
    ],
)
def test_a_list_is_stored_as_a_tuple(name, given, stored):
    assert getattr(Strategy(tp=2, pp=2, **{name: given}), name) == stored


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep_fp32": [3]}, "each item of keep_fp32 must be text, not 3"),
        ({"pp": 2, "pp_cuts": [1.5]}, "each item of pp_cuts must be a whole number, not 1.5"),
        ({"compile": "yes"}, "compile must be true or false or auto, not 'yes'"),
        ({"overlap": "no"}, "overlap must be true or false, not 'no'"),
        ({"recompute": float("nan")}, "recompute must be true, false or a fraction"),
        ({"tp": None}, "tp must be a whole number, not None"),
    ],
)
def test_a_value_of_the_wrong_kind_is_refused(options, message):
    with pytest.raises(MaingradError, match=message):
        Strategy(**options)
