"""Whether a change helped. `docs/causes/compare.md` has the method.

`mix` weights both sides to one mix of shapes, `intervals` says how sure a percentile or a share is, `changes` judges
each of them, `verdict` judges the whole, and `sentences` puts it in words.
"""
