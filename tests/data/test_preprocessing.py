import pytest

from medkdu.data.preprocessing import read_each
from medkdu.errors import InputError


def test_bad_input_is_kept_in_its_place_and_other_errors_are_raised():
    def read(number):
        if number % 3 == 0:
            raise InputError(f"bad {number}")
        return 100 // (number - 100)

    found = list(read_each(read, range(100)))
    assert [str(error) for error in found[::3]] == [f"bad {number}" for number in range(0, 100, 3)]
    assert found[1::3] == [100 // (number - 100) for number in range(1, 100, 3)]
    with pytest.raises(ZeroDivisionError):
        list(read_each(read, [100]))
