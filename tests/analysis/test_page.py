"""A figure's size."""

import matplotlib

from freqdg.analysis import page


def test_only_a_width_fits_a_figure_to_the_page_whatever_the_users_font_type():
    for width, expected in ((None, [8, 4]), (2, [2, 1])):
        with matplotlib.rc_context({"pdf.fonttype": 42}), page.styled(width):
            assert page.new_figure(8, 4).get_size_inches().tolist() == expected
