"""What clients send and get back. The OpenAPI page is made from these."""

import math
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, PlainValidator

from tfmcache.limits import MAX_COLUMNS
from tfmcache.server.settings import MAX_BATCH, MAX_NAME_LENGTH, MAX_TEXT_LENGTH


def _check_name(name: str) -> str:
    if min(name) < " ":
        raise ValueError("a stream's name cannot hold control characters")
    return name


def _check_values(features: dict[str, Any]) -> dict[str, Any]:
    # Checked now, not when the row is learned: a row that got an id must be able to take its label.
    for name, value in features.items():
        if isinstance(value, list | dict):
            raise ValueError(f"{name!r} holds several values; give each a name of its own")
    return features


def _check_label(label: Any) -> Any:
    if isinstance(label, str) and 0 < len(label) <= MAX_TEXT_LENGTH:
        return label
    if isinstance(label, int) or (isinstance(label, float) and math.isfinite(label)):
        return label
    raise ValueError(f"a label is a finite number, a boolean or text of 1 to {MAX_TEXT_LENGTH:,} characters")


Name = Annotated[str, Field(min_length=1, max_length=MAX_NAME_LENGTH), AfterValidator(_check_name)]
Features = Annotated[
    dict[Annotated[str, Field(max_length=MAX_TEXT_LENGTH)], Any],
    Field(max_length=MAX_COLUMNS, examples=[{"size": 2.5, "colour": "red"}]),
    AfterValidator(_check_values),
]
Class = Annotated[Any, PlainValidator(_check_label, json_schema_input_type=str | float | bool)]
Task = Annotated[
    Literal["classification", "regression"] | None,
    Field(description="Of a new stream, which otherwise predicts classes. Later it may be left out."),
]
Levels = Annotated[list[Annotated[float, Field(gt=0, lt=1)]], Field(max_length=100)]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class Predict(_Strict):
    op: Literal["predict"] = "predict"
    stream: Name
    features: Features
    task: Task = None
    levels: Levels | None = Field(
        None, description="Of a regression's quantiles: 0.05, 0.5 and 0.95 unless given."
    )
    keep: bool = Field(True, description="False if no label will follow: no id, and nothing changes.")
    gap: int | None = Field(
        None, ge=0, le=10**12, description="Rows since the newest labelled one. By default they are counted."
    )


class Label(_Strict):
    op: Literal["label"] = "label"
    stream: Name
    id: str = Field(max_length=64, description="As the prediction returned it.")
    label: Class


class Learn(_Strict):
    op: Literal["learn"] = "learn"
    stream: Name
    features: Features
    task: Task = None
    label: Class
    key: str | None = Field(
        None,
        min_length=1,
        max_length=MAX_NAME_LENGTH,
        description="Any text; a repeat with it is learned once.",
    )


class Operations(_Strict):
    operations: list[Annotated[Predict | Label | Learn, Field(discriminator="op")]] = Field(
        max_length=MAX_BATCH, fail_fast=True
    )


@dataclass
class Inspect:
    stream: str
    op = "inspect"


@dataclass
class Delete:
    stream: str
    op = "delete"


Operation = Predict | Label | Learn | Inspect | Delete
Result = dict[str, Any]  # one of the models below, with its HTTP `status`


class Prediction(BaseModel):
    id: str | None
    prediction: str | float | bool | None = Field(description="Null before the stream's first label.")
    classes: list[str | float | bool]
    probabilities: list[float] = Field(description="In the order of `classes`.")
    gap: int


class Forecast(BaseModel):
    id: str | None
    prediction: float | None = Field(description="The mean. Null before the stream's first label.")
    levels: list[float]
    quantiles: list[float] = Field(description="In the order of `levels`; empty before the first label.")
    gap: int


class Receipt(BaseModel):
    applied: bool = Field(description="False if the row already had this label.")
    learned: int = Field(description="Rows that the stream has learned.")
    left_out: int = Field(0, description="Features for which the stream no longer had room; absent if none.")


class Recent(BaseModel):
    scored: int = Field(description="Predictions whose labels came last; the scores are theirs.")
    rows: int = Field(description="Rows that came last; the three counts are theirs.")
    features: int
    unknown: int = Field(description="Features that the stream had not learned.")
    missing: int = Field(description="Learned features that had no value.")


class RecentClasses(Recent):
    accuracy: float | None
    log_loss: float | None
    no_change: float | None = Field(description="The accuracy of repeating the newest label.")
    majority: float | None = Field(description="The accuracy of giving the commonest label.")


class RecentNumbers(Recent):
    coverage: float | None = Field(description="The share of labels inside the 90% interval.")
    width: float | None
    mae: float | None
    last_target_mae: float | None
    running_mean_mae: float | None


class StreamInfo(BaseModel):
    name: str
    task: Task
    predicted: int
    learned: int
    waiting: int
    expired: int
    gap: int
    columns: int
    classes: list[str | float | bool]
    in_memory: bool
    recent: RecentClasses | RecentNumbers


class DamagedStream(BaseModel):
    name: str
    damage: str


class StreamPage(BaseModel):
    streams: list[StreamInfo | DamagedStream]
    next: str | None = Field(description="Pass it as `after` for the next page; null on the last.")


class Refusal(Exception):
    """An operation that was not carried out, and the HTTP status that says why."""

    def __init__(self, status: int, detail: str) -> None:
        super().__init__(status, detail)
        self.result: Result = {"status": status, "detail": detail}
