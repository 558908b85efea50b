"""Random programs in random settings, compared with the plain call. One seed decides a case.

`writer` writes a function as source, of `statements`, `operators`, `joins` and `marked` code.
`programs` gives it its inputs and its ending, `settings` says where and how it runs, and `checks`
holds it to the `reference`. A `Case` is all of that for one seed.

    python -m tests.random_programs 0 1000 [--actors | --kernels] [--fused] [--no-rules] [--show]
"""
