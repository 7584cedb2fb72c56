from laggard.diagnosis.cause import Cause
from laggard.records.colours import WARMING_UP, Look

CAUSE = Cause(name="grammar_compile", look=Look(WARMING_UP, 2), title="grammar_compile", story="{time}", advice="")
