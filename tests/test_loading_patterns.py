"""PEFT's `rank_pattern` and `alpha_pattern`."""

import itertools

from peft.utils.other import get_pattern_key

from trainer_ext.loading.patterns import Patterns


def test_patterns_are_read_as_peft_reads_them():
    names = ["q_proj", "model.q_proj", "model.layers.1.q_proj", "model.layers.11.q_proj", "model.layers.1.kq_proj"]
    keys = ["q_proj", "^q_proj", r".*\.q_proj", "1.q_proj", r"^model\.q_proj$", r"layers\.\d\..*", "k?q_proj", "proj"]
    for pair_of_keys in itertools.permutations(keys, 2):
        values = {key: index for index, key in enumerate(pair_of_keys)}
        wanted = [values.get(get_pattern_key(values, name), 9) for name in names]
        assert [Patterns(values, 9).value(name) for name in names] == wanted
