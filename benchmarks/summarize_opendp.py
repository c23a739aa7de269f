"""The peer's side of `summarize.py opendp`, in an environment with OpenDP's own Polars version.

Arguments: a Parquet file, ρ, the rows a person may have in a group, the groups they may be in, the
largest value and the number of runs. Prints each run's CPU seconds and figures as a line of JSON.
"""

import json
import sys
import time

import numpy as np
import opendp.prelude as dp
import polars as pl

dp.enable_features("contrib")
path, rho, max_rows, max_groups, max_value, run_count = sys.argv[1], *map(float, sys.argv[2:])
value = pl.col("value").fill_nan(0).fill_null(0)
groups = pl.scan_parquet(path).select("group").unique().collect().lazy()  # taken as public

for _ in range(int(run_count)):
    start = time.process_time()
    context = dp.Context.compositor(
        data=pl.scan_parquet(path),
        privacy_unit=dp.unit_of(contributions=1, identifier="person"),
        privacy_loss=dp.loss_of(rho=rho),
        split_evenly_over=1,
        margins=[
            dp.polars.Margin(max_length=2_000_000),
            dp.polars.Margin(by=["group"], max_groups=100),
        ],
    )
    query = (
        context.query()
        .truncate_per_group(int(max_rows), by=["group"])
        .truncate_num_groups(int(max_groups), by=["group"])
        .group_by("group")
        .agg(
            count=dp.len(),
            sum=value.dp.sum((0.0, max_value)),
            median=value.dp.median(np.geomspace(1, max_value, 2000).tolist()),
        )
        .with_keys(groups)
    )
    # The mean is the ratio of the two noisy figures, which costs no further budget.
    figures = query.release().collect().with_columns(mean=pl.col("sum") / pl.col("count"))
    print(json.dumps([time.process_time() - start, figures.to_dict(as_series=False)]))
