"""A sweep by population-based training. Its members are trials that wait for each other after each round.

A member's run goes on for as long as it is kept. One that is replaced ends as pruned, and a new run goes on
from a better one's checkpoint. Every command starts at the first round, and skips what the record has.
"""

import dataclasses
import functools
import shutil
from pathlib import Path

from orchestrator.config.history import UNTIL, history_override
from orchestrator.data.batches import Batches
from orchestrator.data.negatives import with_negatives
from orchestrator.engine.cadence import Segment
from orchestrator.errors import RunFailed
from orchestrator.jobs.inheritance import copy_state
from orchestrator.jobs.spec import JobOrigin, JobSpec
from orchestrator.jobs.sweeps import rounds
from orchestrator.jobs.sweeps.group import Executor
from orchestrator.jobs.sweeps.search import Grid, open_search
from orchestrator.jobs.sweeps.session import Sweep
from orchestrator.jobs.sweeps.space import Choices
from orchestrator.jobs.sweeps.trials import Search, TrialRecord
from orchestrator.reports import wording
from orchestrator.store.tracking import tags
from orchestrator.store.tracking.run_folder import RunFolder
from orchestrator.terminal import note
from orchestrator.workloads.configured.data import prepare_for


class Population(Sweep):
    has_rounds = True
    _round_end = 0  # of the round that is being trained

    @functools.cached_property
    def _ends(self) -> list[int]:
        config = self.plan.checked[0]
        trainer = config.trainer
        dataset = prepare_for(config, self.store, describe=False)
        rows = with_negatives(dataset.splits, config.data.negatives)["train"]
        epoch = Batches(rows, dataset.preprocessor.fields, trainer.batch_size, config.seed).steps_per_epoch
        return rounds.round_ends(
            config.search.rounds, trainer.total_steps(epoch), trainer.evaluation_interval(epoch)
        )

    @property
    def _copies(self) -> Path:
        """The folder of the heirs' checkpoints. It is beside the sweep's files, so no server gets it."""
        return RunFolder(self.store, self.parent.id).path / "copies"

    def count_trials(self) -> int:
        replaced = rounds.replaced_each_round(self.settings, self.plan.size)
        return self.plan.size + replaced * (len(self._ends) - 1)

    def in_words(self) -> str:
        return f"{self.plan.size} members in {len(self._ends)} rounds of population-based training"

    @functools.cached_property
    def search(self) -> Search:
        return Grid(self.space, [])  # which prunes none

    def propose(self) -> None:
        """Add none on the way, since members are added only between rounds."""
        self.planned = len(self.trials)

    def train(self, executor: Executor) -> None:
        size = self.plan.size
        self._draw_first_members()
        for trial in self.trials:
            if self._is_lost(trial):
                trial.try_again()
        members = self.trials[:size]
        next_number = size
        leaving: list[TrialRecord] = []
        diverged: list[Choices] = []
        for number, end in enumerate(self._ends, 1):
            self._round_end = end
            due = [one for one in members if not one.ended and one.paused_at < end]
            executor.train(self, [*due, *leaving])
            self._require_whole_round(members, end)
            if due:
                shutil.rmtree(self._copies, ignore_errors=True)
            ranking = rounds.standing(members, end, self.objective) if self.objective else []
            if not ranking:  # the last round, or all have failed or ended early
                self._prune(members, end)
                executor.train(self, members)
                break
            if due and self.objective:
                score = f"{self.objective.metric} {wording.score(dict(ranking[0].evaluations)[end])}"
                leader = ranking[0].number
                note(f"Round {number} of {len(self._ends)}, step {end}: trial {leader} leads, {score}.")
            diverged += [one.choices for one in members if one.state == "failed" and one.paused_at < end]
            changes = rounds.replacements(self.settings, self.space, members, ranking, end, diverged)
            leaving = [change.worse for change in changes]
            self._prune(leaving, end)
            for change in changes:
                if next_number == len(self.trials):
                    self._add_heir(change, end)
                members = [*(one for one in members if one is not change.worse), self.trials[next_number]]
                next_number += 1
        shutil.rmtree(self._copies, ignore_errors=True)

    def spec_of(self, trial: TrialRecord) -> JobSpec:
        """Return a member's round. Its config has its ancestors' values, so that it can be replayed."""
        segment = Segment(self._round_end, pauses=True)
        if trial.pruned_at:
            segment = Segment(trial.pruned_at, pauses=True, stopped_by="pruning")
        spec = dataclasses.replace(super().spec_of(trial), schedule=(segment,))
        if trial.source is None:
            return spec
        history = self._history(trial)
        entries = [{UNTIL: step} | {key: float(text) for key, text in had.items()} for step, had in history]
        trainer = dataclasses.replace(spec.config.trainer, history=entries)
        return dataclasses.replace(
            spec,
            config=dataclasses.replace(spec.config, trainer=trainer),
            origin=JobOrigin.INHERIT,
            source=self.trials[trial.source].run_id,
            source_step=trial.since,
            source_folder=self._copies / str(trial.number),
            overrides=[*spec.overrides, history_override(history)],
        )

    def _draw_first_members(self) -> None:
        """Draw them as a random search would."""
        if len(self.trials) < self.plan.size:
            first = open_search(self.settings, self.space, self.trials, None)
            for number in range(len(self.trials), self.plan.size):
                self.add(TrialRecord(number, first.propose(number) or {}))

    def _history(self, trial: TrialRecord) -> list[tuple[int, dict[str, str]]]:
        if trial.source is None:
            return []
        ancestor = self.trials[trial.source]
        return [*self._history(ancestor), (trial.since, ancestor.choices)]

    def _add_heir(self, change: rounds.Replacement, step: int) -> None:
        better = change.better
        number = len(self.trials)
        # Before the heir is on record, after which the better one may train on.
        copy_state(RunFolder(self.store, better.run_id or "").files, self._copies / str(number))
        heir = TrialRecord(
            number,
            change.choices,
            evaluations=list(better.evaluations),
            score=better.score,
            steps=step,
            source=better.number,
            since=step,
        )
        self.add(heir)
        self.board.say(heir, f"goes on from trial {better.number}, in place of trial {change.worse.number}.")

    def _prune(self, members: list[TrialRecord], step: int) -> None:
        for member in members:
            if not member.ended:
                member.pruned_at = step

    def _require_whole_round(self, members: list[TrialRecord], end: int) -> None:
        # To replace a member for a lost worker or a full device would make the outcome depend on that.
        for trial in filter(self._is_lost, self.trials):
            cause = f"Trial {trial.number} failed, and the population waits for it. {trial.error}"
            raise self.failure(trial, f"{cause}\n{self.how_to_continue()}")
        # The rounds' ends are worked out here, and a member that disagrees must not pass as a bad one.
        for member in members:
            if member.paused_at == end and (member.steps < end or end == self._ends[-1]):
                raise RunFailed(
                    f"Trial {member.number} has other steps than the sweep planned for its round at {end}.\n"
                    "Start the sweep anew with resume=never."
                )

    def _is_lost(self, trial: TrialRecord) -> bool:
        """Return whether it has failed for another cause than divergence."""
        return trial.state == "failed" and not any(tags.DIVERGED in run.tags for run in self.runs_of(trial))
