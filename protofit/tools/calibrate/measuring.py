"""Measures a profile term by term.

Each run differs from an earlier one in one term of the profile. docs/calibrate.md has the method.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Iterator

from protofit.errors import GpuError
from protofit.layers import small_nets
from protofit.memory import Profile
from protofit.notices import Notice
from protofit.sizes import GIB, MIB
from protofit.tools.calibrate.bench import SIZES, Bench, Reading, Rejected

_BLOCK = 2 * MIB  # CUDA's memory grows in these steps.
_NOISE = 3 * _BLOCK
_FEWEST_HANDLES, _MOST_HANDLES = 3, 384
_DEAREST_HANDLE = 32 * MIB  # Three times what any stack is known to take.
_POSSIBLE = {
    "context": range(8 * MIB, 4 * GIB),
    "thread": range(GIB),
    "cudnn": range(4 * GIB),
    "handle": range(128 * MIB),
    "stream": range(128 * MIB),
}


class Measuring:
    """Turns a built-in profile into a measured one, term by term."""

    def __init__(self, bench: Bench, built_in: Profile, name: str) -> None:
        self._bench, self._built_in = bench, built_in
        self.profile = replace(built_in, name=name, basis="calibrated")
        self.unmeasured: dict[str, str] = {}  # Each term, with the reason.
        self._has_handles = False

    def measure(self) -> None:
        bare = self._bench.run("the context", small_nets.bare())
        self._solve("context", bare)
        self._require_physical(bare)
        self._measure_thread(bare)
        if self._bench.target.engine == "caffe":
            self._skip("this Caffe has no cuDNN", "cudnn", "handle", "stream", "workspace")
            return
        first = self._bench.run("cuDNN's own code", small_nets.with_handles())
        if self.profile.workspace == "shared":
            self._solve("cudnn", first, bare)
            self._require_physical(first)
            self._skip("this fork shares them among its layers", "handle", "stream", "workspace")
            return
        self._measure_handles(bare, first)
        if self.profile.workspace == "pooled":
            self._skip("this fork has a pool for it", "workspace")
        elif self._has_handles or self._bench.target.engine:
            self._measure_workspace()
        else:
            self.profile = replace(self.profile, algorithm="winograd")
            self.unmeasured["workspace"] = "no cuDNN was seen, so the smallest kind is used"

    def warnings(self) -> Iterator[Notice]:
        for reason in dict.fromkeys(self.unmeasured.values()):
            terms = ", ".join(term for term, why in self.unmeasured.items() if why == reason)
            yield Notice("not_calibrated", f"not measured: {terms}; {reason}")
        if self._bench.target.engine is None:
            engine = "cudnn" if self._has_handles else "caffe"
            yield Notice(
                "library_not_read",
                "Caffe's library could not be read, so calibrate again yourself when it changes. "
                f"The runs show {'a' if self._has_handles else 'no'} cost for cuDNN; give "
                f"--engine {engine} to plan for that build alone",
            )

    def _measure_thread(self, bare: Reading) -> None:
        net = small_nets.reading(self._bench.write_databases())
        try:
            reading = self._bench.run("a prefetching thread", net)
        except Rejected as error:
            self._skip(f"this Caffe may have no LMDB ({error})", "thread")
        else:
            self._solve("thread", reading, bare)
            self._require_physical(reading)

    def _measure_handles(self, bare: Reading, first: Reading) -> None:
        """What the runs so far have shown decides how many handles the next one can afford."""
        each = min((first.peak - bare.peak + _BLOCK) // first.need.cudnn_handles, _DEAREST_HANDLE)
        count = self._affordable(first, each)
        plain = self._bench.run("a cuDNN handle", small_nets.with_handles(plain=count))
        self._solve("handle", plain, first)
        count = self._affordable(first, self.profile.handle * 5 // 4 + _BLOCK // 2)
        streams = self._bench.run("a stream", small_nets.with_handles(with_streams=count))
        self._solve("stream", streams, first)
        if not self.profile.stream:  # Both runs measure a handle, and this one is sized better.
            self._solve("handle", streams, first)
        self._solve("cudnn", first, bare)
        self._require_physical(first, plain, streams)
        self._has_handles = streams.peak - bare.peak > _NOISE

    def _affordable(self, base: Reading, each: int) -> int:
        room = min((self._bench.target.room_bytes - base.peak) // 2, GIB)
        count = min(room // max(each, 1), _MOST_HANDLES)
        if count < _FEWEST_HANDLES:
            raise self._bench.too_full("a cuDNN handle")
        return count

    def _measure_workspace(self) -> None:
        run, expected = self._bench.run("the workspace", small_nets.with_workspaces()), self.profile
        laws = [
            replace(expected, algorithm="copies"),
            replace(expected, algorithm="winograd"),
            replace(expected, algorithm="copies", workspace="uncapped"),  # A port without the mark.
        ]
        best = min(laws, key=lambda law: abs(run.unexplained(law)))
        predicted = run.need.under(best).overhead_parts["workspace"]
        if run.unexplained(best) > 2 * predicted + 8 * _NOISE:
            raise self._impossible()
        # cuDNN may take less for one shape than it does as a rule. More is never set aside.
        if abs(run.unexplained(best)) <= _NOISE + predicted // 4 or run.unexplained(expected) > 0:
            self.profile = best
        else:
            self._skip("the run took less than expected, and matched no known kind", "workspace")

    def _solve(self, term: str, run: Reading, base: Reading | None = None) -> None:
        """Give `term` the size that explains what `run` took more than `base`."""

        def sized(size: int) -> Profile:
            change: dict[str, Any] = {term: size}
            return replace(self.profile, **change)

        def gap(size: int) -> int:
            return run.unexplained(sized(size)) - (base.unexplained(sized(size)) if base else 0)

        self.profile = sized(max(0, gap(0) // (gap(0) - gap(1))))

    def _require_physical(self, *runs: Reading) -> None:
        """A size below zero was raised to zero, and then the profile does not explain its run."""
        possible = all(getattr(self.profile, term) in _POSSIBLE[term] for term in SIZES)
        misses = (abs(run.unexplained(self.profile)) - run.peak // 50 for run in runs)
        if not possible or max(misses) > _NOISE:
            raise self._impossible()

    def _impossible(self) -> GpuError:
        return GpuError(
            f"the runs on {self._bench.target.card} gave figures that cannot be right; close "
            "other programs that use the card, and try again"
        )

    def _skip(self, reason: str, *terms: str) -> None:
        told = f"{reason}, so the built-in profile {self._built_in.name} is used instead"
        self.unmeasured.update(dict.fromkeys(terms, told))
