from laggard.diagnosis.cause import Cause
from laggard.records.colours import HOST, Look

CAUSE = Cause(name="engine_paused", look=Look(HOST, 5), title="engine_paused", story="{time}", advice="")
