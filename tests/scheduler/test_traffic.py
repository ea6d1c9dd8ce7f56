"""The rule for storing a value or computing it again."""

from minifuser.scheduler.traffic import MAX_COSTLY, MAX_STEPS, Recipe, weigh


def test_each_lap_pays_for_what_it_does_not_read_anyway():
    recipe = Recipe({"x": 100, "y": 30}, steps=1, costly=0, writes=4)
    assert weigh(50, recipe, [{"x"}, set()]) == (150, 4 + 30 + 130, False)
    assert weigh(50, recipe, [{"x", "y"}], in_memory=True) == (50, 4, False)


def test_neither_way_pays_in_a_near_tie():
    verdicts = [weigh(50, Recipe({"x": read}, 1, 0)) for read in (80, 95, 105, 120)]
    assert [x.recomputing_pays() for x in verdicts] == [True, False, False, False]
    assert [x.storing_pays() for x in verdicts] == [False, False, False, True]


def test_too_much_arithmetic_outweighs_any_bytes():
    for steps, costly in [(MAX_STEPS + 1, 0), (1, MAX_COSTLY + 1)]:
        traffic = weigh(50, Recipe({}, steps, costly))
        assert traffic.storing_pays()
        assert not traffic.recomputing_pays()
