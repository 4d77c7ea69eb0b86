"""What the terminal and the page both say of `--tune`."""

from __future__ import annotations

from trtq.results import Candidate, Outcome, Tuning

_RESULTS = {
    Outcome.KEPT: "kept",
    Outcome.FASTER: "faster, but not the fastest",
    Outcome.WITHIN_NOISE: "within the noise",
    Outcome.SLOWER: "slower",
    Outcome.INACCURATE: "fails the guard",
    Outcome.UNMEASURED: "not measured",
    Outcome.PINNED: "only compared",
    Outcome.FAILED: "failed",
}


def tuning_facts(tuning: Tuning) -> list[tuple[str, str]]:
    kept = tuning.winner
    gain = f"{kept.speedup or 1:.2f}x as fast as the default plan"
    if not tuning.changes_the_plan:
        text = "the default plan: no candidate that may be kept is faster by more than the noise"
    elif kept.moves:
        text = f"{kept.name}: {gain}"
    else:
        text = f"{kept.name} wins, {gain}: the file holds an {kept.name} engine"
    rows = [("Tuning", text)]
    if tuning.reused:
        rows.append(("", f"as an earlier build chose; to tune again, delete {tuning.file}"))
    elif tuning.file:
        rows.append(("", f"remembered in {tuning.file}"))
    return rows


def tuning_rows(tuning: Tuning) -> list[tuple[str, ...]]:
    """A header, and a row for each candidate. The first and last columns are text."""
    times = ["Median ms"]
    if tuning.profiles != (0,):
        times = [f"Profile {number} ms" for number in tuning.profiles]
    rows = [("Candidate", "SQNR dB", *times, "Speed-up", "Result")]
    for each in tuning.candidates:
        medians = [f"{median:.3f}" for median in each.median_ms] or ["-"] * len(times)
        sqnr = "-" if each.sqnr_db is None else f"{each.sqnr_db:.1f}"
        speedup = "-" if each.speedup is None else f"{each.speedup:.2f}x"
        rows.append((each.name, sqnr, *medians, speedup, _result(each)))
    return rows


def _result(candidate: Candidate) -> str:
    text = _RESULTS[candidate.outcome] if candidate.outcome else "-"
    if candidate.outcome is Outcome.WITHIN_NOISE and candidate.noise is not None:
        return f"{text} of {candidate.noise:.0%}"
    if candidate.outcome is Outcome.SLOWER and (candidate.speedup or 0) > 1:
        return f"{text} in one profile"
    return f"{text}: {candidate.reason}" if candidate.reason else text
