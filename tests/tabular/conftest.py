import numpy as np
import pytest


@pytest.fixture
def shop():
    """Sales that follow a price, a town, the weekend and a trend. A missing rating matters too."""
    pd, rng, count = pytest.importorskip("pandas"), np.random.default_rng(0), 400
    days = pd.Timestamp("2021-01-01") + pd.to_timedelta(rng.integers(0, 700, count), "D")
    frame = pd.DataFrame(
        {
            "price": rng.lognormal(size=count).astype(np.float32),
            "stock": rng.integers(0, 50, count),
            "town": rng.choice(np.array(["Bern", "Chur", "Genf", None]), count),
            "day": days,
            "open": rng.random(count) < 0.5,
            "rating": np.where(rng.random(count) < 0.3, np.nan, rng.normal(size=count)),
        }
    )
    effects = [np.log(frame.price), frame.town == "Chur", days.day_of_week > 4, days.year - 2021]
    sales = 100 + 10 * np.sum([*effects, frame.rating.isna()], 0)
    return frame.assign(sales=sales, level=np.where(sales > 115, "high", "low"))
