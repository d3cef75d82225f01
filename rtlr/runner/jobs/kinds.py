"""A run either learns from data or acts in an environment. The rest of the runner asks here."""

from collections.abc import Sequence

from rtlr.native.backend import Backend
from rtlr.runner.config.build import ConfigError
from rtlr.runner.config.settings import Variant
from rtlr.runner.data.linear_path import plan_of
from rtlr.runner.jobs.agent_job import AgentJob
from rtlr.runner.jobs.job import Job, chunks
from rtlr.runner.plan.agent_plan import AgentPlan
from rtlr.runner.plan.plan import Plan

AnyPlan = Plan | AgentPlan


def planned(variant: Variant, backend: Backend) -> AnyPlan:
    if "environment" in variant.settings:
        return AgentPlan(variant, backend)
    if "agent" in variant.settings:
        raise ConfigError("environment", f"run {variant.name!r} has an agent, and so needs one")
    return plan_of(variant, backend)


def job_of(plan: AnyPlan, seeds: Sequence[int]) -> Job | AgentJob:
    return AgentJob(plan, seeds) if isinstance(plan, AgentPlan) else Job(plan, seeds)


def total_steps(plan: AnyPlan) -> int:
    if isinstance(plan, AgentPlan):
        return plan.training.steps
    return sum(chunk.stop - chunk.start for chunk in chunks(plan))
