import tomllib

from hypothesis import example, given
from hypothesis import strategies as st

from fedbus.toml_file import toml_text

SCALARS = (
    st.text() | st.integers() | st.booleans() | st.floats(allow_nan=False, allow_infinity=False)
)
FIELDS = st.dictionaries(st.sampled_from(["a", "b_c"]), SCALARS | st.lists(SCALARS), min_size=1)


@given(FIELDS)
@example({"a": '\x7f\x00\n"\\ \N{GRINNING FACE}'})
def test_what_is_written_reads_back_the_same(fields):
    text = toml_text(fields) + toml_text({}, "empty") + toml_text(fields, "train.extra")
    assert tomllib.loads(text) == fields | {"train": {"extra": fields}}
