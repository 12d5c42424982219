"""A short, seeded run of each fuzzer in tests/fuzzing."""

from collections import Counter

import pytest

from fuzzing import READERS
from fuzzing.cases import make_case, try_case

CASES = {"expressions": 500, "graphs": 150, "idx": 200, "tables": 300, "checkpoints": 200}


@pytest.mark.parametrize("reader", READERS)
def test_damaged_input_gives_a_result_or_a_message(reader, tmp_path):
    verdicts = Counter()
    for seed in range(CASES.get(reader, 100)):
        verdict, fault = try_case(make_case(READERS[reader], seed), tmp_path / str(seed))
        assert fault is None, f"to keep its files: PYTHONPATH=tests python -m fuzzing {reader} --first {seed}"
        verdicts[verdict] += 1
    assert min(verdicts["accepted"], verdicts["refused"]) > verdicts.total() / 20, verdicts
