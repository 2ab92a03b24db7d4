from controller.policy.trial import Trial


def share_on(trial, steps, seconds_when_on):
    settings = []
    for _ in range(steps):
        settings.append(on := trial.on)
        trial.record(on, 3, seconds_when_on if on else 1.0)
    return sum(settings) / steps


def test_an_option_is_on_while_it_gains_and_is_tried_again_later():
    trial = Trial()
    assert share_on(trial, 8192, 0.8) > 0.95
    assert 0 < share_on(trial, 8192, 0.99) < 0.05
    assert share_on(trial, 8192, 0.8) > 0.95
