"""How close `freeze` stays to stock JAX on pretrained models: `python -m benchmarks.accuracy`.

`make bench-accuracy` installs what it needs. It downloads 540 MB from the Hugging Face Hub.
ONNX Runtime runs under `--peer-python`. Its outputs and stock JAX's are kept in
`build/benchmarks/cache`, or in the folder that `BENCHMARKS_CACHE` names, so a second run computes
only `freeze`'s. Empty that folder after upgrading ONNX Runtime.

Every engine answers one input at a time. No input comes from a photograph or a sentence of the
calibration data. To try other options:

    from benchmarks.accuracy.cases import CASES
    from benchmarks.accuracy.distance import distance

    case = CASES["resnet50"]
    frozen = jax_mkl.freeze(case.function, *case.inputs[0], calibration=case.calibration, ...)
    print(distance(case.outputs(frozen), case.stock_outputs))
"""
