"""The results of tau-bench (a list of episodes) and of tau2-bench (an object with simulations)."""

from typing import Any

from statewatch.reliability.attempts import Attempt
from statewatch.reliability.files import Records
from statewatch.reliability.formats.shared import (
    Dollars,
    OptionalName,
    PlannedAttempts,
    ResultPart,
    Reward,
    TaskName,
    is_full_marks,
    not_run,
    parse_part,
)


class _Episode(ResultPart):
    task: TaskName
    reward: Reward
    trial: int
    info: dict[str, Any] | None = None


def is_tau(record: dict[str, Any]) -> bool:
    """By now, its `task_id` has been renamed to `task`."""
    return {"task", "reward", "trial"} <= record.keys()


def read_tau(name: str, records: Records) -> list[Attempt]:
    episodes = [
        parse_part(_Episode, record, f"{name}:{line}: not a result of tau-bench")
        for line, record in records
    ]
    attempts = []
    for episode in sorted(episodes, key=lambda episode: episode.trial):
        passed = is_full_marks(episode.reward)
        errored = episode.reward is None or (not passed and "error" in (episode.info or {}))
        attempts.append(Attempt(episode.task, passed, errored=errored))
    return attempts


class _RewardInfo(ResultPart):
    reward: Reward


class _Simulation(ResultPart):
    task_id: TaskName
    trial: int | None = None
    termination_reason: str | None = None
    agent_cost: Dollars = None
    reward_info: _RewardInfo | None = None
    reward: Reward = None  # in an index, instead of `reward_info`


class _AgentInfo(ResultPart):
    llm: OptionalName = None


class _EnvironmentInfo(ResultPart):
    domain_name: OptionalName = None


class _Tau2Info(ResultPart):
    num_trials: PlannedAttempts = 1
    agent_info: _AgentInfo | None = None
    environment_info: _EnvironmentInfo | None = None


class _Tau2Task(ResultPart):
    id: TaskName


class _Tau2Results(ResultPart):
    info: _Tau2Info
    tasks: list[_Tau2Task] | None = None
    simulations: list[_Simulation] | None = None
    simulation_index: list[_Simulation] | None = None  # when each simulation has its own file


def is_tau2(record: dict[str, Any]) -> bool:
    return "simulations" in record or "simulation_index" in record


def read_tau2(name: str, document: dict[str, Any]) -> list[Attempt]:
    results = parse_part(_Tau2Results, document, f"{name}: not results of tau2-bench")
    info, simulations = results.info, results.simulations or results.simulation_index or []
    model = info.agent_info.llm if info.agent_info else None
    domain = info.environment_info.domain_name if info.environment_info else None
    attempts = []
    for one in sorted(simulations, key=lambda one: one.trial or 0):
        reward = one.reward_info.reward if one.reward_info else one.reward
        if one.termination_reason == "infrastructure_error":  # tau2-bench leaves these out too
            attempts.append(Attempt(one.task_id, None, model, domain))
        elif reward is None:
            attempts.append(
                Attempt(one.task_id, False, model, domain, one.agent_cost, errored=True)
            )
        else:
            attempts.append(
                Attempt(one.task_id, is_full_marks(reward), model, domain, one.agent_cost)
            )
    if not attempts:
        return []
    tasks = (task.id for task in results.tasks or [])
    return attempts + not_run(attempts, tasks, info.num_trials, model, domain)
