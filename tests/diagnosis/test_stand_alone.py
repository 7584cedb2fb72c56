"""A cause is one file and one row, and the diagnosis is the same for every engine."""

import re
from pathlib import Path

from laggard import diagnosis
from laggard.diagnosis.cause import NO_TOKENS
from laggard.diagnosis.causes import BY_NAME, CAUSES
from laggard.records.engines import ENGINES, SETTINGS
from laggard.records.verdicts import STRAGGLER_CAUSES

FILES = sorted(Path(diagnosis.__file__).parent.rglob("*.py"))


def mentions(pattern, files):
    return [(file.name, found) for file in files for found in re.findall(pattern, file.read_text())]


def test_the_core_names_no_cause():
    core = [file for file in FILES if file.parent.name != "causes"]
    assert mentions(rf"\b(?:{'|'.join(BY_NAME)})\b", core) == []


def test_the_diagnosis_names_no_engines_flag():
    flags = [flag for engine in ENGINES.values() for flags in engine.flags.values() for flag in flags]
    assert mentions("|".join(map(re.escape, flags)), FILES) == []


def test_advice_and_engines_name_only_known_settings():
    texts = [text for each in CAUSES for text in (each.advice, *each.advice_on.values())]
    texts += [words.advice for each in CAUSES for words in each.variants.values()]
    named = set(re.findall(r"\{(\w+)}", " ".join(texts)))
    assert {name for each in CAUSES for name in each.advice_on} <= {*ENGINES, NO_TOKENS}
    assert named.union(*(engine.flags for engine in ENGINES.values())) - SETTINGS.keys() == set()


def test_the_store_knows_the_causes_that_act_on_ranks():
    assert set(STRAGGLER_CAUSES) == {cause.name for cause in CAUSES if cause.acts_on == "ranks"}
