"""The one choice of a kernel and its tile for a GEMM, which the launcher, warm-up, the tuner and `doctor` share."""

import logging
import math
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from ..operands import DeviceInfo
from .config import GemmConfig, GemmProblem, Kernel, LayerShape, fit_to_problem
from .heuristic import can_run, heuristic_config, heuristic_kernel
from .reduction_order import in_fixed_order, invariant_kernel
from .tables import NO_TABLE, TableMatch, file_name, find_table

logger = logging.getLogger(__name__)

# For each layer shape. Packed batches bring a new M at almost every step.
MAX_CACHED_PROBLEMS = 4096


class Selection(NamedTuple):
    """What runs, and where it comes from."""

    config: GemmConfig
    wanted: GemmConfig  # Before it was fitted to shared memory.
    from_table: bool


class GemmSelector:
    """Chooses the configs of one layer shape on one device. `select` is the launcher's cached form of `choose`."""

    def __init__(
        self, shape: LayerShape, device_info: DeviceInfo, table: TableMatch = NO_TABLE, batch_invariant: bool = False
    ) -> None:
        self.shape = shape
        self.device_info = device_info
        self.table = table
        self.batch_invariant = batch_invariant
        self.select = lru_cache(MAX_CACHED_PROBLEMS)(self._choose_and_log)
        self._logged_source = False
        self._logged_reduction = False

    @classmethod
    def load(
        cls, shape: LayerShape, device_info: DeviceInfo, itemsize: int, user_folder: Path, batch_invariant: bool = False
    ) -> "GemmSelector":
        """Return the selector with the best table, for a layer whose activations have `itemsize`."""
        table = find_table(shape, device_info.name, user_folder) if has_tables(shape, itemsize) else NO_TABLE
        return cls(shape, device_info, table, batch_invariant)

    def choose(self, problem: GemmProblem) -> Selection:
        """Take the table's best config that can run the problem, or else the heuristic's.

        An entry displaces only a kernel that it was measured against. So a table of the grouped kernel alone gives that
        kernel's tiles, and takes no GEMM from the others.
        """
        if self.batch_invariant and not problem.role.transposed:
            return self._choose_in_fixed_order(problem)
        kernel = heuristic_kernel(problem, self.device_info)
        measured = self.measured_configs(problem)
        from_table = kernel in measured
        wanted = next(iter(measured.values())) if from_table else heuristic_config(kernel, problem, self.device_info)
        return Selection(fit_to_problem(wanted, problem, self.device_info.shared_memory), wanted, from_table)

    def _choose_in_fixed_order(self, problem: GemmProblem) -> Selection:
        """Take the one kernel that serves every M, and a tile that leaves the order of summation as it is."""
        kernel = invariant_kernel(problem, self.device_info)
        measured = self.measured_configs(problem).get(kernel)
        from_table = measured is not None and measured == in_fixed_order(measured, problem)
        wanted = in_fixed_order(
            measured if measured and from_table else heuristic_config(kernel, problem, self.device_info), problem
        )
        return Selection(fit_to_problem(wanted, problem, self.device_info.shared_memory), wanted, from_table)

    def measured_configs(self, problem: GemmProblem) -> dict[Kernel, GemmConfig]:
        """Return the table's configs that can run the problem, best first, at the nearest size on a log scale."""
        by_rows = self.table.measured.get(problem.role.name)
        if not by_rows:
            return {}
        rows_per_expert = problem.rows_per_expert
        configs = by_rows[min(by_rows, key=lambda measured_at: abs(math.log(measured_at / rows_per_expert)))]
        if self.table.kind == "nearest":
            # Which kernel wins, and with which of the Hopper kernel's tiles, depends on how N and K fill the GPU.
            return {kernel: config for kernel, config in configs.items() if kernel == "grouped"}
        return {kernel: config for kernel, config in configs.items() if can_run(config, problem, self.device_info)}

    def _choose_and_log(self, problem: GemmProblem) -> GemmConfig:
        config, wanted, from_table = self.choose(problem)
        if not self._logged_source and (from_table or config.kernel == "grouped"):
            self._logged_source = True
            if has_tables(self.shape, problem.dtype.itemsize):
                self._log_source(from_table)
        if config != wanted and not self._logged_reduction:
            self._logged_reduction = True
            message = "%s has %d bytes of shared memory, so tiles shrink to fit: %s became %s."
            logger.warning(message, self.device_info.name, self.device_info.shared_memory, wanted, config)
        return config

    def _log_source(self, from_table: bool) -> None:
        name = file_name(self.shape, self.device_info.name).removesuffix(".json")
        source = f"{self.table.path} ({self.table.kind} match)" if from_table else "the heuristic"
        is_exact = from_table and self.table.kind == "exact"
        level = logging.INFO if is_exact or not self.shape.num_experts else logging.WARNING
        message = "Tiles for %s: %s. `trainer-ext tune --model NAME` measures them on this device."
        logger.log(level, message, name, source)


def has_tables(shape: LayerShape, itemsize: int) -> bool:
    """Return whether tables apply to a layer. A quantized format's are measured in 16 bits, on the tensor cores."""
    return itemsize != 4 or shape.format == "fp32"
