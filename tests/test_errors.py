from erl.errors import forget_warnings, warn_once


def test_a_topic_is_warned_of_once_in_each_job(caplog):
    for _ in range(2):
        forget_warnings()
        warn_once("task 1 is odd", topic="odd")
        warn_once("task 2 is odd", topic="odd")
        warn_once("a remark")
        warn_once("a remark")
    assert caplog.messages == ["task 1 is odd", "a remark"] * 2
