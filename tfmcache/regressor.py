"""StreamRegressor: one cached stream of numeric targets behind River's interface."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from river import base

from tfmcache.estimator import StreamEstimator
from tfmcache.models.targets import LEVELS
from tfmcache.serving.pool import Forecast, check_levels

if TYPE_CHECKING:
    import pandas as pd

UNINFORMED = Forecast([0.0] * (1 + len(LEVELS)))  # River's regressors say 0 before their first target


class StreamRegressor(StreamEstimator, base.Regressor):
    """A pretrained tabular model that learns a numeric target, of any scale, and gives its quantiles.

    The parameters are StreamClassifier's, and the default checkpoint is "regressor".

    Examples
    --------
    >>> model = StreamRegressor()
    >>> for hour in range(200):
    ...     model.learn_one({"hour": hour % 24}, 100 + 10 * (hour % 24))
    >>> round(model.predict_one({"hour": 8}), -1)
    180.0
    """

    _task = "regression"

    def forecast_one(self, x: dict[Any, Any], gap: int | None = None, **unknown: Any) -> Forecast:
        """The mean and any quantiles, from one pass. `gap` is this row's delay."""
        return self._answer(x, gap, unknown) or UNINFORMED

    def predict_one(self, x: dict[Any, Any], gap: int | None = None, **unknown: Any) -> float:
        return self.forecast_one(x, gap, **unknown).mean

    def predict_quantiles_one(
        self, x: dict[Any, Any], levels: Iterable[float], gap: int | None = None
    ) -> list[float]:
        """For each level between 0 and 1, the value that the target stays below with that probability."""
        checked = check_levels(levels)
        return self.forecast_one(x, gap).quantiles(checked)

    def predict_many(self, X: "pd.DataFrame") -> "pd.Series":
        import pandas as pd

        return pd.Series([(answer or UNINFORMED).mean for answer in self._answers(X)], X.index, float)

    def predict_quantiles_many(self, X: "pd.DataFrame", levels: Iterable[float]) -> "pd.DataFrame":
        """A column for each level."""
        import pandas as pd

        checked = check_levels(levels)
        rows = [(answer or UNINFORMED).quantiles(checked) for answer in self._answers(X)]
        return pd.DataFrame(rows, X.index, checked, float)
