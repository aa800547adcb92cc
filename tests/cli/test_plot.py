from megatron_kernels.bench import plot
from megatron_kernels.bench.measure import OURS, Measurement


def test_a_line_joins_the_even_widths_of_one_implementation_and_direction():
    timed = [
        (OURS, "forward", 4096, 90),
        (OURS, "forward", 2047, 60),
        (OURS, "forward", 1024, 80),
        (OURS, "backward", 1024, 150),
        ("eager", "forward", 1024, 30),
        ("apex", "forward", 1024, None),
    ]
    results = [
        Measurement("norm", "bf16", (1, width), who, way, percent_of_limit=percent)
        for who, way, width, percent in timed
    ]
    (axes,) = plot.draw(results, "a GPU").axes
    *curves, _limit = axes.lines
    assert [line.get_xydata().tolist() for line in curves] == [
        [[1024, 30]],
        [[1024, 150]],
        [[1024, 80], [4096, 90]],
        [[2047, 60]],
    ]
    assert len({(line.get_color(), line.get_markerfacecolor()) for line in curves}) == 3
    assert axes.get_ylim()[1] > 150


def test_a_plot_of_nothing_says_so():
    assert "Nothing has been timed." in plot.svg(plot.draw([], "a GPU"))
