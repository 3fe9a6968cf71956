"""A sweep by population-based training. Its members are trials that wait for each other after each round.

A member's run goes on for as long as it is kept. One that is replaced ends as pruned, and a new run goes on
from a better one's checkpoint. Every command starts at the first round, and skips what the record has.
"""

import dataclasses
import functools
import shutil
from dataclasses import dataclass
from pathlib import Path

from orchestrator.config.history import UNTIL, history_override
from orchestrator.data.batches import Batches
from orchestrator.data.negatives import with_negatives
from orchestrator.engine.cadence import Halt
from orchestrator.errors import RunFailed, UserError
from orchestrator.jobs.sweeps import rounds
from orchestrator.jobs.sweeps.driver import SweepDriver
from orchestrator.jobs.sweeps.job import TrialRequest
from orchestrator.jobs.sweeps.member import Inheritance, MemberRound, copy_state
from orchestrator.jobs.sweeps.search import Grid, Search, open_search
from orchestrator.jobs.sweeps.session import Sweep
from orchestrator.jobs.sweeps.space import Choices
from orchestrator.jobs.sweeps.trials import TrialRecord
from orchestrator.reports import wording
from orchestrator.runtime.signals.stop import Stop
from orchestrator.store.tracking import tags
from orchestrator.store.tracking.lookup import runs_tagged
from orchestrator.store.tracking.run_folder import RunFolder
from orchestrator.terminal import note
from orchestrator.workloads.configured.data import prepare_for


@dataclass
class Population(Sweep):
    _end: int = 0  # of the round that is being trained

    @functools.cached_property
    def _ends(self) -> list[int]:
        config = self.plan.checked[0]
        trainer, dataset = config.trainer, prepare_for(config, self.data.store, describe=False)
        rows = with_negatives(dataset.splits, config.data.negatives)["train"]
        epoch = Batches(rows, dataset.preprocessor.fields, trainer.batch_size, config.seed).steps_per_epoch
        return rounds.round_ends(
            config.search.rounds, trainer.total_steps(epoch), trainer.evaluation_interval(epoch)
        )

    @property
    def _copies(self) -> Path:
        """Beside the sweep's files, so that they are not sent to a tracking server."""
        return RunFolder(self.data.store, self.parent.id).path / "copies"

    def planned(self) -> int:
        replaced = rounds.replaced_each_round(self.plan.shared.search, self.plan.size)
        return self.plan.size + replaced * (len(self._ends) - 1)

    def in_words(self, planned: int) -> str:
        return f"{self.plan.size} members in {len(self._ends)} rounds of population-based training"

    def search(self) -> Search:
        """Draw the first members, as a random search would. No others are proposed."""
        if len(self.trials) < self.plan.size:
            first = open_search(self.plan.shared.search, self.plan.space, self.trials, None)
            for number in range(len(self.trials), self.plan.size):
                self._add(TrialRecord(number, first.propose(number) or {}))
        return _NoProposals(self.plan.space, [])

    def train(self, driver: SweepDriver, stop: Stop) -> None:
        driver.pool.keeps_idle_workers = True
        for trial in self.trials:
            if trial.state == "failed" and not self._has_diverged(trial):
                trial.state, trial.error = "waiting", None
        members, next_number = self.trials[: self.plan.size], self.plan.size
        leaving: list[TrialRecord] = []
        diverged: list[Choices] = []
        for number, end in enumerate(self._ends, 1):
            self._end = end
            due = [one for one in members if not one.ended and one.paused_at < end]
            driver.run(stop, [*due, *leaving])
            self._raise_for_failures(driver)
            self._require_evaluated(members, end)
            if due:
                shutil.rmtree(self._copies, ignore_errors=True)
            ranking = rounds.standing(members, end, driver.objective) if driver.objective else []
            if not ranking:  # the last round, or all have failed or ended early
                self._prune(members, end)
                driver.run(stop, members)
                break
            if due and driver.objective:
                score = f"{driver.objective.metric} {wording.score(dict(ranking[0].evaluations)[end])}"
                leader = ranking[0].number
                note(f"Round {number} of {len(self._ends)}, step {end}: trial {leader} leads, {score}.")
            diverged += [one.choices for one in members if one.state == "failed" and one.paused_at < end]
            changes = rounds.replacements(driver.settings, self.plan.space, members, ranking, end, diverged)
            leaving = [change.worse for change in changes]
            self._prune(leaving, end)
            for change in changes:
                if next_number == len(self.trials):
                    self._add_heir(driver, change, end)
                members = [*(one for one in members if one is not change.worse), self.trials[next_number]]
                next_number += 1
        shutil.rmtree(self._copies, ignore_errors=True)

    def request(self, trial: TrialRecord) -> TrialRequest:
        """A member's config holds its ancestors' values, so that it gives the same bits from step 0."""
        plain, history = super().request(trial), self._history(trial)
        halt = Halt(trial.pruned_at, prunes=True) if trial.pruned_at else Halt(self._end)
        if trial.source is None:
            return dataclasses.replace(plain, member_round=MemberRound(halt, None))
        entries = [{UNTIL: step} | {key: float(text) for key, text in had.items()} for step, had in history]
        trainer = dataclasses.replace(plain.config.trainer, history=entries)
        source = self.trials[trial.source].run_id or ""
        return dataclasses.replace(
            plain,
            config=dataclasses.replace(plain.config, trainer=trainer),
            overrides=[*plain.overrides, history_override(history)],
            member_round=MemberRound(
                halt, Inheritance(source, trial.since, self._copies / str(trial.number))
            ),
        )

    def _history(self, trial: TrialRecord) -> list[tuple[int, dict[str, str]]]:
        if trial.source is None:
            return []
        ancestor = self.trials[trial.source]
        return [*self._history(ancestor), (trial.since, ancestor.choices)]

    def _add_heir(self, driver: SweepDriver, change: rounds.Replacement, step: int) -> None:
        better, number = change.better, len(self.trials)
        # Before the heir is on record, after which the better one may train on.
        copy_state(RunFolder(self.data.store, better.run_id or "").files, self._copies / str(number))
        heir = TrialRecord(number, change.choices, evaluations=list(better.evaluations), score=better.score)
        heir.source, heir.since, heir.steps = better.number, step, step
        self._add(heir)
        driver.board.say(
            heir, f"goes on from trial {better.number}, in place of trial {change.worse.number}."
        )

    def _add(self, trial: TrialRecord) -> None:
        self.record.save_trial(trial)
        self.trials.append(trial)

    def _prune(self, members: list[TrialRecord], step: int) -> None:
        for member in members:
            if not member.ended:
                member.pruned_at = step

    def _raise_for_failures(self, driver: SweepDriver) -> None:
        """To replace a member for a lost worker or a full device would make the outcome depend on that."""
        for trial in self.trials:
            if trial.state == "failed" and not self._has_diverged(trial):
                failure = UserError if trial.number in driver.refused else RunFailed
                raise failure(
                    f"Trial {trial.number} failed, and the population waits for it. {trial.error}\n"
                    f"{self.how_to_continue()}"
                )

    def _require_evaluated(self, members: list[TrialRecord], end: int) -> None:
        """The rounds' ends are worked out here, and a member that disagrees must not pass as a bad one."""
        for member in members:
            if member.paused_at == end and (member.steps < end or end == self._ends[-1]):
                raise RunFailed(
                    f"Trial {member.number} has other steps than the sweep planned for its round at {end}.\n"
                    "Start the sweep anew with resume=never."
                )

    def _has_diverged(self, trial: TrialRecord) -> bool:
        runs = runs_tagged(self.data.store, {tags.PARENT: self.parent.id, tags.TRIAL: str(trial.number)})
        return any(tags.DIVERGED in run.tags for run in runs)


class _NoProposals(Grid):
    def propose(self, number: int) -> None:
        return None
