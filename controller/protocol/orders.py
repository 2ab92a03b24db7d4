"""Messages from the controller to an executor. An order stays in effect until the next one, so the
executor never waits for one."""

import math
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from controller.protocol.arrays import Floats
from controller.protocol.drafter import MAX_CATCH_UP, DrafterInfo
from controller.protocol.requests import Request
from controller.protocol.verifier import MAX_NODES
from cost_models.drafting import DraftWork

MAX_UNSEEN_REPORTS = 32  # an executor pauses once the controller is this many steps behind

Weights = Mapping[str, Floats]
"""The weights of each drafter's calibrator."""


class Admission(NamedTuple):
    request: Request
    expected_hit: int = 0  # tokens that the verifier probably has cached


class DraftAheadParams(NamedTuple):
    """For a drafter that keeps drafting while a step is verified."""

    unit_costs: DraftWork  # seconds
    call_seconds: float  # how long a step waits for drafts that were not made ahead


@dataclass(frozen=True)
class DraftParams:
    """What one drafter is asked for in each step."""

    depths: Mapping[str, int]  # by request; others are left out
    cutoff: float = 0.0  # the raw survival below which the drafter may stop
    probes: Mapping[str, int] = field(default_factory=dict)  # further depths, for one step only
    threshold: float = 0.0  # the calibrated survival that is expected to pay for verifying a node
    catch_up: int = MAX_CATCH_UP  # the most unprocessed tokens that one call may work through
    seconds: float = 0.0  # the expected time of the next call
    timeout: float = math.inf  # seconds after which the step runs without these drafts
    windows: Mapping[str, int] = field(default_factory=dict)  # by request
    draws: bool = False  # whether to draw tokens from a q, for rejection sampling
    overlapped: bool = False  # whether there are two cohorts
    ahead: DraftAheadParams | None = None
    skip_from: float = math.inf  # a request is left out if the cheapest expects this many tokens


@dataclass(frozen=True)
class Plan:
    """Which requests to draft for, and how."""

    drafters: Mapping[str, DraftParams] = field(default_factory=dict)  # cheapest first
    replicas: Mapping[str, DrafterInfo] = field(default_factory=dict)  # the usable ones, by id
    features: bool = False  # whether the verifier is to keep target features
    calibrated: bool = False  # True: whole trees by calibrated chance. False: raw main paths.
    repair: bool = False
    cohorts: int = 1  # with two, one drafts while the other is verified
    learners: tuple[str, ...] = ()  # the drafters that observe every step, asked for drafts or not


class Budget(NamedTuple):
    """How many of a step's likeliest nodes to verify."""

    nodes: int = MAX_NODES  # at most
    rows: int = sys.maxsize  # at most, with the anchors and the prompt chunks
    # [rows + 1] the tokens that a step of each size must yield to be worth its time. From one size
    # to the next, that is the least survival that is worth the row.
    prices: Floats | None = None


class Order(NamedTuple):
    seen: int  # reports that the controller has read
    release: tuple[str, ...]
    admit: tuple[Admission, ...]
    prefill_rows: int  # the most prompt tokens in a step that also decodes
    plan: Plan | None  # None keeps the last
    weights: Weights
    budget: Budget | None  # with None, each step sends its `Confidences` and waits for a budget
