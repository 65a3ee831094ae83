"""Everything that is drawn with matplotlib.

matplotlib and scikit-learn take over a second to import, which a message about a bad table should not wait for. So
other modules import this package inside the function that draws.
"""
