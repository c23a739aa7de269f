"""Runs in the peer's environment: AIM from dpmm, at its quicker setting, on coded rows."""

import json
import sys
import time

import pandas as pd
from dpmm.pipelines import AIMPipeline

source, destination, epsilon, delta = sys.argv[1:]
codes = pd.read_csv(source)
start = time.perf_counter()
pipeline = AIMPipeline(
    float(epsilon),
    float(delta),
    disable_processing=True,
    compress=False,
    n_jobs=1,
    max_model_size=1,
    gen_kwargs={"n_iters": 300},
)
pipeline.fit(codes, domain={name: int(codes[name].max()) + 1 for name in codes})
synthetic = pipeline.generate(n_records=len(codes))
print(json.dumps(time.perf_counter() - start))
synthetic[codes.columns].to_csv(destination, index=False)
