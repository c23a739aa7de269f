"""Whether a release at ε = 1, with no schema, holds only values that exist."""

import sys

import common
import numpy as np
import pandas as pd

import incrowd

cases = common.load_shared("cases")


def share(table):
    return incrowd.share(table, epsilon=1, one_row_per_person=True).data


def measure_run(seed):
    prices, gains = cases.make_price_list(seed), cases.make_top_coded_amount(seed)
    churn = pd.read_csv(common.DATA / "churn_raw.csv")
    steps, visits = share(cases.make_increments(seed)), share(cases.make_office_hours(seed)).visit
    new_prices, new_gains, new_churn = share(prices), share(gains).gain, share(churn)
    is_open = (visits.dt.day_of_week < 5) & visits.dt.hour.between(9, 16)
    return {
        "30 prices: rows with a real one": new_prices.unit_price.isin(prices.unit_price).mean(),
        "Steps of 500, 15 and 0.25: values on them": np.mean(steps % [500, 15, 0.25] == 0),
        "Office hours: visits within them": (is_open & (visits.dt.minute % 15 == 0)).mean(),
        "Top code of 0.5%: released over real rows": (new_gains == 99_999).mean()
        / (gains.gain == 99_999).mean(),
        "Top code: released over real maximum": new_gains.max() / gains.gain.max(),
        "Top code: released over real mean": new_gains.mean() / gains.gain.mean(),
        "Churn: rows with a real area code": new_churn["Area Code"].isin(churn["Area Code"]).mean(),
        "Churn: states kept, of 51": len(set(new_churn.get("State", ())) & set(churn.State)),
    }


if __name__ == "__main__":
    runs = pd.DataFrame(map(measure_run, range(int(sys.argv[1]) if sys.argv[1:] else 10)))
    summary = runs.agg(["median", "min", "max"]).T.astype(float).reset_index(names="Figure")
    common.print_table(summary.to_dict("records"))
