import keras

from orchestrator.workloads.script.fit.callback_settings import CallbackSettings


def digests_of_a_schedule(source):
    cell = {"__name__": "__main__"}
    exec(compile(f"schedule = lambda epoch: {source}", "<ipython-input-3>", "exec"), cell)
    callback = keras.callbacks.LearningRateScheduler(cell["schedule"])
    return CallbackSettings({"LearningRateScheduler#1": callback}, skipped=[]).digests


def test_a_number_that_is_edited_in_a_notebooks_function_is_another_setting():
    first = digests_of_a_schedule("(0.1, 0.01)[epoch > 5]")

    assert digests_of_a_schedule("(0.1, 0.01)[epoch > 5]") == first
    assert digests_of_a_schedule("(0.1, 0.01)[epoch > 6]") != first
    assert digests_of_a_schedule("(0.1, 0.02)[epoch > 5]") != first
