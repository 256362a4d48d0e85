from itertools import combinations, permutations
from math import comb

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import linalg, stats

from benchmarks.calibration import coverage, leak, null_distances
from mia_eval.measure import distributions
from mia_eval.measure.grades import fails, leak_grade, worst
from mia_eval.measure.identification import identify, line_up_wins, rank_table
from mia_eval.measure.intervals import bounded_interval
from mia_eval.measure.memorisation import Neighbours, memorisation, nearest_is_trained
from mia_eval.profile.schema import Thresholds


def test_a_tie_and_no_result_count_against_a_hit():
    assert rank_table(np.array([[1.0, 1, 2], [np.nan] * 3])).tolist() == [[2, 2, 3], [3, 3, 3]]
    blind = identify(np.zeros((2, 30, 30)), np.arange(30), 0)
    assert (blind.p_value, blind.strongest.score, blind.similarity_p.min()) == (1, 0, 1)


@given(st.integers(2, 3000), st.floats(0, 1))
def test_the_line_up_formula(candidates, share):
    rank, size = 1 + round(share**4 * (candidates - 1)), min(candidates, 100)
    expected = comb(candidates - rank, size - 1) / comb(candidates - 1, size - 1)
    assert line_up_wins(np.array([rank]), candidates)[0] == pytest.approx(expected)


def test_the_p_value_agrees_with_full_enumeration():
    distances, labels = np.random.default_rng(3).random((2, 3, 7)), np.array([4, 0, 2])
    distances[0, range(3), labels] -= 0.1
    table = rank_table(distances)
    sums = np.array([table[:, range(3), list(draw)].sum(1).min() for draw in permutations(range(7), 3)])
    exact = (sums <= table[:, range(3), labels].sum(1).min()).mean()
    assert 0.02 < exact < 0.5
    assert identify(distances, labels, 0).p_value == pytest.approx(exact, abs=0.015)


def test_nothing_to_find_is_rarely_found():
    rng = np.random.default_rng(0)
    results = [identify(*null_distances(rng), seed) for seed in range(80)]
    assert sum(result.p_value < 0.05 for result in results) <= 9
    assert sum(result.similarity_p.min() < 0.05 for result in results) <= 9
    assert stats.kstest([result.p_value for result in results], "uniform").pvalue > 0.01


def test_one_exposed_person_stands_out_where_the_mean_shows_nothing():
    distances = np.random.default_rng(1).normal(size=(2, 100, 100))
    distances[1, 17, 17] = -7
    result = identify(distances, np.arange(100), 0)
    assert result.p_value > 0.01
    assert np.flatnonzero(result.stands_out).tolist() == [17]


@pytest.mark.parametrize("count", [10, 40, 100])
@pytest.mark.parametrize("rate", [0.01, 0.05, 0.2, 0.6])
def test_intervals_cover(count, rate):
    assert coverage(count, rate) >= 0.95


def test_intervals_for_fractions_cover_and_no_hits_is_not_certainty():
    rng = np.random.default_rng(0)
    intervals = [bounded_interval(rng.beta(0.05, 0.95, 40)) for _ in range(300)]
    assert np.mean([low <= 0.05 <= high for low, high in intervals]) >= 0.95
    assert bounded_interval(np.zeros(40)) == pytest.approx((0, 1 - 0.025 ** (1 / 40)))
    assert bounded_interval(np.zeros(40), 3)[1] > bounded_interval(np.zeros(40))[1]
    assert bounded_interval(np.full(40, 1e-30)) == pytest.approx(bounded_interval(np.zeros(40)))


def test_the_score_does_not_fall_with_the_number_of_classes():
    few, many = (np.mean([leak(classes, seed).strongest.score for seed in range(5)]) for classes in (100, 10_000))
    assert few > 20 and many == pytest.approx(few, abs=6)


@pytest.mark.parametrize("members", [2, 4, 6])
def test_the_nearest_image_is_sought_among_equally_many(members):
    distances, trained = np.random.default_rng(members).random(8), np.arange(8) < members
    size = min(members, 8 - members)
    wins = [
        min(own) < min(other)
        for own in combinations(distances[trained], size)
        for other in combinations(distances[~trained], size)
    ]
    assert nearest_is_trained(distances, trained) == pytest.approx(np.mean(wins))


def test_more_training_images_alone_are_not_memorisation():
    rng, trained = np.random.default_rng(0), np.arange(60) < 50

    def classes(shift):
        return [Neighbours(rng.normal(size=(2, 2, 60)) - shift * trained, trained) for _ in range(3)]

    assert sum(memorisation(classes(0), seed).p_value < 0.05 for seed in range(60)) <= 7
    assert memorisation(classes(1.5), 0).p_value < 0.01


def test_grades():
    rules = Thresholds()
    assert [leak_grade(*figures, rules) for figures in ((20, 0.009), (19.9, 0.009), (90, 0.01))] == [
        "high",
        "moderate",
        None,
    ]
    assert [
        worst(grades) for grades in ([], [None], ["low", None], ["low", "inconclusive"], ["moderate", "inconclusive"])
    ] == ["inconclusive", "inconclusive", "low", "inconclusive", "moderate"]
    assert [fails(grade, "high") for grade in ("low", "inconclusive", "moderate", "high")] == [False, True, False, True]


def test_the_frechet_distance_agrees_with_the_matrix_square_root():
    rng = np.random.default_rng(0)
    made, real = rng.normal(size=(50, 5)) @ rng.normal(size=(5, 5)), 1 + rng.normal(size=(70, 5))
    first, second = np.cov(made.T), np.cov(real.T)
    expected = np.square(made.mean(0) - real.mean(0)).sum() + np.trace(
        first + second - 2 * linalg.sqrtm(first @ second).real
    )
    assert distributions.frechet_distance(made, real) == pytest.approx(expected)


def test_coverage_figures_on_a_line():
    """The real balls have radii 3, 2, 2, 2 and 3, so they span −3 to 7."""
    real, made = np.arange(5.0)[:, None], np.array([[6.5], [20], [21], [22]])
    assert distributions.coverage_figures(made, real) == {
        "precision": 1 / 4,
        "recall": 1.0,
        "density": 1 / 12,
        "coverage": 1 / 5,
    }
    assert distributions.nearest_distance(made, real)[0] == 2.5**2


def test_photographs_of_one_subject_are_shuffled_together():
    """Each subject's photographs are alike, and all lie on one side, so an image-by-image shuffle sees a leak."""
    rng, subjects = np.random.default_rng(0), np.repeat(np.arange(12), 10)

    def p_values(grouped, shift=0):
        for seed in range(20):
            distances = (rng.normal(size=12) - shift * (np.arange(12) < 6))[subjects] + 0.1 * rng.normal(size=120)
            own = Neighbours(distances[None, None], subjects < 6, subjects.tolist() if grouped else None)
            yield memorisation([own], seed).p_value

    assert sum(p < 0.05 for p in p_values(True)) <= 3 < sum(p < 0.05 for p in p_values(False))
    assert np.median(list(p_values(True, shift=4))) < 0.01
