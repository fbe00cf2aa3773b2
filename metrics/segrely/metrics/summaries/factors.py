"""The factors among the columns of a table of cases, and the rows of each level."""

from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd

from segrely.core.image.volume import Array, Mask
from segrely.schemas.cohort.levels import Levels, levels_by_factor
from segrely.schemas.factors import GROUP, POPULATION, subset_name
from segrely.schemas.study import Study

# In memory, a further column of `cohort.csv` starts so, since it may have any name.
FURTHER = "factor "


def further_columns(cases: pd.DataFrame) -> dict[str, str]:
    """By their names in `cohort.csv`, what the table calls its further columns."""
    return {name.removeprefix(FURTHER): name for name in cases if str(name).startswith(FURTHER)}


class Factors:
    """The levels of each factor of a table, which may have many rows for a case."""

    def __init__(self, cases: pd.DataFrame, study: Study) -> None:
        self._study, self._case_of_row = study, pd.factorize(cases["case"])[0]
        firsts = cases.iloc[np.unique(self._case_of_row, return_index=True)[1]]
        names = {POPULATION: POPULATION, GROUP: GROUP} | further_columns(cases)
        columns = {name: [*firsts[own].fillna("").astype(str)] for name, own in names.items()}
        self.levels: Mapping[str, Levels] = levels_by_factor(
            columns, firsts["patient"].nunique(), study.listed_factors
        )
        self._of_cases: Mapping[str, Array] = {
            name: np.array(own.of_cases, object) for name, own in self.levels.items()
        }

    def rows(self, factor: str, level: str) -> Mask:
        """Mark the rows of that level, or with "" those that have none."""
        return np.asarray((self._of_cases[factor] == level)[self._case_of_row], bool)

    def in_detail(self) -> Iterator[tuple[str, str]]:
        """The factors and levels that get every score: populations, groups, and the study's.

        They come in the order in which they may leave, since of levels that add up to nearly all
        cases, the last is withheld. That is the largest, as the question is about the small ones.
        Of two, each tells of the other, so all sites prefer the same one.
        """
        listed = {factor.name: factor.levels for factor in self._study.listed_factors}
        for factor in dict.fromkeys((POPULATION, *listed, GROUP)):
            levels = self.levels[factor]
            names = levels.names if factor in (POPULATION, GROUP) else listed[factor]
            sizes = {name: size for name in names if (size := levels.of_cases.count(name))}
            is_by_size = factor != POPULATION and len(listed.get(factor, ())) > 2
            for level in sorted(sizes, key=sizes.__getitem__) if is_by_size else sizes:
                yield factor, level

    def subsets(self) -> dict[str, Mask]:
        """The rows of each level of `in_detail`, by its name in `summary.csv`."""
        return {subset_name(*each): self.rows(*each) for each in self.in_detail()}
