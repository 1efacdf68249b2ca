import pytest

from erl.envs.answers import answer_reward, exact_match, f1_score, gold_answers
from erl.errors import InputError
from erl.tasks.files import Row


@pytest.mark.parametrize(
    ("answer", "gold", "f1", "reward"),
    [
        ("the  Eiffel Tower!", "Eiffel tower", 1, 1),
        ("U.S.A.", "USA", 1, 1),
        ("1922", "October 1922", 2 / 3, 2 / 3),  # precision 1, recall 1/2
        ("New York New York", "New York City", 4 / 7, 4 / 7),  # precision 2/4, recall 2/3
        ("it is in Paris of course", "Paris", 2 / 7, 0),  # below 0.3
        ("x y z 1 2 3 4 5 6 7", "x y z b c d e f g h", 0.3, 0.3),
        ("yes it is", "yes", 0, 0),
        ("no", "no way", 0, 0),
        ("Yes.", "yes", 1, 1),
        ("theatre", "atre", 0, 0),
        ("well-known", "well known", 0, 0),  # punctuation is dropped, not turned into a space
        ("", "Paris", 0, 0),
    ],
)
def test_scores_equal_hand_computed_ones(answer, gold, f1, reward):
    assert f1_score(answer, gold) == pytest.approx(f1)
    assert answer_reward(answer, [gold]) == pytest.approx(reward)


@pytest.mark.parametrize(
    ("answer", "gold"), [("-4", "4"), ("6.2 km", "62 km"), ("3 - 5", "5 - 3"), ("C", "C++"), ("the", "A"), ("?", "A")]
)
def test_what_normalising_would_lose_of_a_value_still_counts(answer, gold):
    assert (answer_reward(answer, [gold]), exact_match(answer, gold)) == (0, False)


@pytest.mark.parametrize(
    ("answer", "gold"), [("1000", "1,000"), ("F16", "F-16"), ("the 2016-17 season.", "2016-17 Season"), ("a", "A")]
)
def test_another_spelling_of_a_value_is_an_exact_match(answer, gold):
    assert (answer_reward(answer, [gold]), exact_match(answer, gold)) == (1, True)


def test_the_best_of_several_gold_answers_counts():
    assert answer_reward("NYC", ["New York", "NYC"]) == 1


@pytest.mark.parametrize(
    ("values", "answers"),
    [
        ({"Answer": 0}, ["0"]),
        ({"answer": 1922.0}, ["1922"]),
        ({"golden_answers": ["a", "b"]}, ["a", "b"]),
        ({"answers": '["a", "b"]'}, ["a", "b"]),
        ({"answer": "[1, 2]"}, ["[1, 2]"]),
        ({"answer": '[["a"],["b"]]'}, ['[["a"],["b"]]']),
        ({"answer": [[1, 2], [3, 4]]}, ["[[1, 2], [3, 4]]"]),
        ({"answer": ['["a", "b"]']}, ['["a", "b"]']),
        ({"answer": '[{"x": 1}]'}, ['[{"x": 1}]']),
        ({"answers": [{"text": "a"}, {"text": "b"}]}, ["a", "b"]),
        ({"answers": {"text": ["a"], "answer_start": [3]}}, ["a"]),
        ({"reward_model": {"ground_truth": {"target": ["a"]}}}, ["a"]),
    ],
)
def test_published_answer_columns_are_read(values, answers):
    assert gold_answers(Row(values, "here", 0)) == answers


@pytest.mark.parametrize("value", [None, " ", float("nan"), [], {"other": 1}, [["a", "b"], ["c"]]])
def test_a_row_without_an_answer_is_named(value):
    with pytest.raises(InputError, match=r"^line 3: "):
        gold_answers(Row({"answer": value}, "line 3", 0))
