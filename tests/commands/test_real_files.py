"""Each public data set, as its source saved it, gives a table like itself."""

import numpy as np
import pytest
from support.noise import seeded
from support.unit import with_unit

import incrowd
from incrowd.evaluation.exact import infer_typed_frame
from incrowd.evaluation.fidelity import compare_columns
from incrowd.io.read import read_table
from incrowd.spec.schema import Schema

FILES = {
    "bank-full.csv": ({"target": "y"}, []),
    "churn.csv": ({}, ["Phone"]),
    "churn_raw.csv": ({"target": "Churn?"}, ["Phone"]),
    "Telco-Customer-Churn.csv": ({"target": "Churn"}, ["customerID"]),
    "hillstrom.csv.gz": ({}, []),
    "hotel_bookings.csv.gz": ({}, []),
    "marketing_campaign.csv": ({}, ["ID"]),
    "credit_default_taiwan.xlsx": ({}, ["ID"]),
    "detailing.csv": ({"person": "id", "time": "month"}, []),
    "CDNOW_master.txt": ({"person": "customer_id", "time": "date", "period": "day"}, []),
    "attribution_events_62k.csv.gz": ({"person": "customer_id"}, []),
    "attribution_journeys_ihc.json.gz": ({"person": "conversion_id"}, ["session_id"]),
}


@pytest.mark.parametrize("name", FILES)
def test_share_accepts_unmodified_file(shared, name):
    (options, identifiers), path = FILES[name], shared / "data" / name
    with seeded():
        synthetic = incrowd.share(path, epsilon=1, **with_unit(options)).data
    real = infer_typed_frame(read_table(path).collect(), Schema())[0].drop(identifiers)
    assert synthetic.columns == real.columns
    assert synthetic.height == pytest.approx(real.height, rel=0.35)
    columns = [column for column in real.columns if column != options.get("person")]
    assert [synthetic[c].dtype.is_numeric() for c in columns] == [
        real[c].dtype.is_numeric() for c in columns
    ]
    assert (
        np.mean([one.distance for one in compare_columns(real[columns], synthetic[columns])]) < 0.15
    )
