"""The script that chooses a learning rate."""

import pytest

import pilot_rates
from nbutils.files import write_json


def test_a_pilot_takes_the_presets_steps_on_an_eighth_of_the_text():
    pcgu = pilot_rates.pilot_params("smollm2-1.7b-instruct", "pcgu", 0.5).pcgu
    assert (pcgu.max_pairs, pcgu.batch_size, pcgu.learning_rate) == (864 // 8, 32 // 8, 0.5)


@pytest.mark.parametrize("method", pilot_rates.PILOTS)
def test_a_ruinous_rate_is_not_chosen_and_no_test_data_is_scored(smoke, tmp_path, method):
    write_json(preset := tmp_path / "tiny.json", smoke().model_dump(mode="json"))
    found = pilot_rates.compare_rates(str(preset), method, [1e-6, 3])
    assert found["chosen"].tolist() == [True, False]
    scored = [path.name for path in tmp_path.glob("*-pilots/*/scores/*/*")]
    assert scored and all("-validation-" in name for name in scored)
